"""The board on which workers say that they are busy."""

import ctypes
import time

import pytest
import torch

from kvrelay.kernels.cpu.backend import CpuKernels
from tests.kernels.cpu.test_cpu_kernels import batch_of


@pytest.fixture
def cpu_and_board():
    cpu = CpuKernels(torch.bfloat16)
    board = (ctypes.c_int64 * (cpu.library.board_bytes() // 8))()
    cpu.library.join_board(board)
    yield cpu, board
    CpuKernels(torch.bfloat16)  # back to the machine's own


@pytest.mark.parametrize("rows", [1, 2])
def test_a_worker_says_whether_it_is_on_a_prompt(cpu_and_board, rows):
    cpu, board = cpu_and_board
    batch = batch_of([range(rows)], [[0]], 16)
    cpu.plan_attention(batch, batch, (), False)
    cpu.add(torch.ones(4, 4), torch.ones(4, 4))
    assert [stamp % 2 for stamp in board if stamp] == [rows - 1]
    assert not cpu.library.leave_cores_to_prompts()  # not to its own


@pytest.mark.parametrize(("on_prompt", "age"), [(1, 0), (0, 0), (1, 10**9)])
def test_it_leaves_its_cores_only_to_a_prompt_that_is_under_way(cpu_and_board, on_prompt, age):
    cpu, board = cpu_and_board
    cpu.add(torch.ones(4, 4), torch.ones(4, 4))
    free, answers = list(board).index(0), []
    for _ in range(20):  # a stamp may go stale if this process is held up
        board[free] = (time.monotonic_ns() - age) & ~1 | on_prompt
        answers.append(cpu.library.leave_cores_to_prompts())
    assert any(answers) == (on_prompt and not age)
    assert sum(map(bool, board)) == (1 if any(answers) else 2)
