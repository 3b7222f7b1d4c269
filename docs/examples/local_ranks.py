"""Runs a script as several ranks on this machine's CPU, which talk by gloo over loopback.

python local_ranks.py 3 paddle_llama.py --scheme wint8
"""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed


def environment(rank: int, ranks: int, port: int) -> dict[str, str]:
    """What `torch.distributed.init_process_group` and `paddle.distributed.init_parallel_env` read."""
    settings = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": max((os.cpu_count() or 1) // ranks, 1),
        "RANK": rank,
        "WORLD_SIZE": ranks,
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_MASTER": f"127.0.0.1:{port}",
        "PADDLE_CURRENT_ENDPOINT": f"127.0.0.1:{port}",
        "PADDLE_TRAINER_ID": rank,
        "PADDLE_TRAINERS_NUM": ranks,
    }
    return {**os.environ, **{name: str(value) for name, value in settings.items()}}


def run(ranks: int, arguments: list[str], timeout: float | None = None) -> int:
    """Python's exit status. Once a rank fails the others are stopped, as they would wait for it forever."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, *arguments]
    processes = [subprocess.Popen(command, env=environment(rank, ranks, port)) for rank in range(ranks)]
    with ThreadPoolExecutor(ranks) as pool:
        try:
            ended = as_completed([pool.submit(process.wait) for process in processes], timeout)
            return next(filter(None, (end.result() for end in ended)), 0)
        finally:
            for process in processes:
                process.kill()


if __name__ == "__main__":
    sys.exit(run(int(sys.argv[1]), sys.argv[2:]))
