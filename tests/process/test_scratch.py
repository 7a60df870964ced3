import subprocess
import sys
from pathlib import Path

from kvrelay.process.scratch import scratch_folder
from tests.support.processes import wait_for

OWNER = """
import sys
from kvrelay.process.scratch import scratch_folder

with scratch_folder(sys.argv[1]) as folder:
    (folder / "file").touch()
    print(folder, flush=True)
    sys.stdin.read()
"""


def test_the_folder_is_private_and_goes_with_its_block(tmp_path):
    with scratch_folder(str(tmp_path)) as folder:
        assert folder.stat().st_mode & 0o777 == 0o700
    assert not folder.exists()


def test_the_folder_of_a_killed_process_is_removed_and_nothing_else(tmp_path):
    (parent := tmp_path / "a b $HOME *").mkdir()
    (parent / "kept").touch()
    command = [sys.executable, "-c", OWNER, str(parent)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as owner:
        folder = Path(owner.stdout.readline().removesuffix("\n"))
        assert (folder / "file").exists()
        owner.kill()
    wait_for(lambda: not folder.exists(), seconds=20)
    assert (parent / "kept").exists()
