from kvrelay.worker.host import run_worker
from kvrelay_prefill.service import PREFILL

run_worker(PREFILL)
