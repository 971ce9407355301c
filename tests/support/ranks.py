"""Run a function on real ranks, each a process of its own."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy

from support.data import ROOT

# conftest.py has this server import support/preload.py.
_CONTEXT = multiprocessing.get_context("forkserver")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def fsdp2(data_parallel=2, tensor_parallel=1):
    return ModelParallelStrategy(data_parallel, tensor_parallel)


def on_ranks(size, function, *arguments, timeout=200):
    """Each rank's result, or None for one that ended its own process with status 0."""
    shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with tempfile.TemporaryDirectory() as folder:
        processes = []
        for rank in range(size):
            variables = {
                **shared,
                "WORLD_SIZE": str(size),
                "RANK": str(rank),
                "LOCAL_RANK": str(rank),
            }
            job = variables, f"{folder}/{rank}", function, arguments
            processes.append(_CONTEXT.Process(target=_rank, args=job))
            processes[-1].start()
        deadline = time.monotonic() + timeout
        try:
            while any(p.is_alive() for p in processes) and not any(p.exitcode for p in processes):
                assert time.monotonic() < deadline, f"the ranks hung for {timeout} s"
                time.sleep(0.05)
        finally:
            for process in processes:
                process.kill()
        errors = [path.read_text() for path in sorted(Path(folder).glob("*.error"))]
        assert not errors, "\n".join(errors)
        results = [Path(f"{folder}/{rank}") for rank in range(size)]
        return [
            None if process.exitcode == 0 and not path.exists() else pickle.loads(path.read_bytes())
            for process, path in zip(processes, results, strict=True)
        ]


def _rank(environment, path, function, arguments):
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    try:
        Path(path).write_bytes(pickle.dumps(function(*arguments)))
    except BaseException:
        Path(f"{path}.error").write_text(traceback.format_exc())
        raise
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def in_process(function, *arguments, timeout=200):
    """Run a function in a process that is no rank, and return that process's exit code."""
    process = _CONTEXT.Process(target=_alone, args=(dict(os.environ), function, arguments))
    process.start()
    process.join(timeout)
    exit_code = process.exitcode
    process.kill()
    assert exit_code is not None, f"the process hung for {timeout} s"
    return exit_code


def _alone(environment, function, arguments):
    os.environ.update(environment)
    function(*arguments)


def start(*arguments, program=sys.executable, **environment):
    folders = ROOT / "tests/integrations", os.environ["PYTHONPATH"]
    path = os.pathsep.join(map(str, folders))
    variables = {**os.environ, "PYTHONPATH": path, **environment}
    command = [program, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=variables, text=True, start_new_session=True, **pipes)


def finish(process, timeout=200, fails=False):
    """Its output, or its errors if it is meant to fail."""
    try:
        output, errors = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired as error:
        printed = b"".join(filter(None, (error.stdout, error.stderr))).decode(errors="replace")
        raise AssertionError(f"It hung for {timeout} s, after printing:\n{printed}") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert bool(process.returncode) == fails, output + errors
    return errors if fails else output


needs_hydra_main = pytest.mark.xfail(
    sys.version_info >= (3, 14), reason="argparse refuses Hydra 1.3's own flags"
)


def run(*arguments, fails=False, **options):
    return finish(start(*arguments, **options), fails=fails)
