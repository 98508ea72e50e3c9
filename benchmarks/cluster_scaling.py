"""Compares `batch` and `train` on one core with a Ray cluster of two one-core nodes, in bytes and in speed.

The nodes are network namespaces of this machine, and the second cannot see the model's directory. Needs Linux, root,
iproute2 and the `ray` extra. Start-up, which includes copying the model to the second node, is reported separately.
"""

import argparse
import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import ropewalk

HEAD_ADDRESS = "10.77.0.1:6379"
NAMESPACES = ["ropewalk1", "ropewalk2"]
WORDS = (Path(__file__).parent / "texts" / "prose.txt").read_text("utf-8").split()


def run_job(command, model, out, cluster):
    """Print the seconds until the first result, and per row or step after the first round."""
    timestamps = {}
    start_time = time.perf_counter()
    options = {"out": out, "cluster": cluster or None, "threads": 1, "overwrite": True, "on_note": lambda _: None}
    if command == "batch":
        rows = [{"prompt": " ".join(WORDS[index : index + 6])} for index in range(256)]
        first_count = 0
        on_progress = lambda result: timestamps.setdefault(result.completed_row_count, time.perf_counter())  # noqa: E731
        ropewalk.batch(model, data=rows, raw=True, max_tokens=24, ignore_eos=True, on_progress=on_progress, **options)
    else:
        rows = [{"text": " ".join(WORDS[index : index + 240])} for index in range(16)]
        first_count = 1  # which compiles the step
        on_step = lambda result: timestamps.setdefault(len(result.losses), time.perf_counter())  # noqa: E731
        ropewalk.train(model, data=rows, steps=3, batch_size=4, max_length=512, on_step=on_step, **options)
    seconds = timestamps[max(timestamps)] - timestamps[first_count]
    print(json.dumps({"start": timestamps[first_count] - start_time, "seconds": seconds}))


def run_on_node(index, *command):
    prefix = ["ip", "netns", "exec", NAMESPACES[index], "taskset", "-c", str(index)]
    return subprocess.run([*prefix, *map(str, command)], check=True, text=True, stdout=subprocess.PIPE).stdout


def start_nodes(hidden_directory):
    for name in NAMESPACES:
        subprocess.run(["ip", "netns", "add", name], check=True)
    run_on_node(0, "ip", "link", "add", "link0", "type", "veth", "peer", "name", "link0", "netns", NAMESPACES[1])
    for index in range(2):
        run_on_node(
            index,
            "sh",
            "-c",
            f"ip addr add 10.77.0.{index + 1}/24 dev link0; ip link set link0 up; "
            "ip link set lo up; ip route add default dev link0",
        )
    ray = (
        f"{Path(sys.executable).with_name('ray')} start --num-cpus 1 --object-store-memory 300000000 --node-ip-address"
    )
    run_on_node(0, "sh", "-c", f"{ray} 10.77.0.1 --head --include-dashboard=false --disable-usage-stats > /dev/null")
    script = f'mount -t tmpfs none "$0" && {ray} 10.77.0.2 --address {HEAD_ADDRESS} > /dev/null'
    run_on_node(1, "sh", "-c", script, hidden_directory)  # `ip netns exec` has its own mount namespace


def stop_nodes():
    for name in NAMESPACES:
        subprocess.run(f"ip netns pids {name} | xargs -r kill -9; ip netns delete {name}", shell=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file in a directory of its own")
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    model = arguments.model.absolute()
    if arguments.job:
        command, out, cluster = arguments.job
        return run_job(command, model, out, cluster)
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    try:
        start_nodes(model.parent)
        for command, suffix in [("batch", "jsonl"), ("train", "gguf")]:
            paths = [model.with_name(f"{name}.{suffix}") for name in ("one", "two")]
            one, two = (
                json.loads(
                    run_on_node(0, sys.executable, __file__, model, "--job", command, path, cluster).splitlines()[-1]
                )
                for path, cluster in zip(paths, ["", HEAD_ADDRESS], strict=True)
            )
            is_equal = paths[0].read_bytes() == paths[1].read_bytes()
            print(f"{command}: {one['seconds'] / two['seconds']:.2f}x, equal bytes: {is_equal}; one {one}, two {two}")
    finally:
        stop_nodes()


if __name__ == "__main__":
    main()
