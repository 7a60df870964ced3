from kvrelay.worker.main import run_worker
from kvrelay_prefill.service import PREFILL

run_worker(PREFILL)
