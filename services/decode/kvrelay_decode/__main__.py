from kvrelay.worker.main import run_worker
from kvrelay_decode.service import DECODE

run_worker(DECODE)
