"""Rows in processes of their own, which compile together and are then timed one at a time."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from benchmarks import python_path


def start(worker, backend, *arguments):
    env = {**os.environ, "PYTHONPATH": python_path(), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    env |= {"JAX_PLATFORMS": backend, "PEERS_GPU": "1" if backend == "cuda" else ""}
    command = [sys.executable, "-m", worker, backend, json.dumps(arguments)]
    return subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def run(worker, rows, backend, size, jobs):
    """Each row's name and result, or None if it failed. A row's workload is the first word of its name."""
    names = list(rows)
    for first in range(0, len(names), jobs):
        batch = names[first : first + jobs]
        processes = {name: start(worker, backend, name.partition("_")[0], *rows[name][size]) for name in batch}
        for process in processes.values():
            process.stdout.readline()
        for name, process in processes.items():
            printed, _ = process.communicate("\n")
            yield name, None if process.returncode else json.loads(printed.splitlines()[-1])


def serve(prepare):
    """A worker's side: `prepare(backend, workload, *arguments)` compiles, and its result measures when told to."""
    import ka

    row = prepare(ka.backend(sys.argv[1]), *json.loads(sys.argv[2]))
    print("ready", flush=True)
    sys.stdin.readline()
    print(json.dumps(row.measure()))


def main(parser, argv, worker, rows, header, line, targets):
    """`rows` has each row's arguments at three sizes: tiny, for a CPU and for a GPU. Gives the exit status."""
    parser.add_argument("--gpu", action="store_true", help="run on an NVIDIA GPU, at larger sizes")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, to check the results; the times mean nothing")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help=f"parts of names: {', '.join(rows)}")
    parser.add_argument("--jobs", type=int, help="rows that compile at once (default: all with --gpu, or else one)")
    parser.add_argument("--profile", action="store_true", help="print each gradient's launches and their times")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results there")
    args = parser.parse_args(argv)
    if unknown := [text for text in args.only if not any(text in name for name in rows)]:
        parser.error(f"no row's name contains {unknown[0]!r}. The rows are {', '.join(rows)}.")
    rows = {name: sizes for name, sizes in rows.items() if any(text in name for text in args.only)}
    backend, size, results = "cuda" if args.gpu else "cpu", 0 if args.tiny else 1 + args.gpu, {}
    print(header, flush=True)
    for name, row in run(worker, rows, backend, size, args.jobs or (len(rows) if args.gpu else 1)):
        results[name] = row
        print(f"{name:16}{line(name, row) + '  WRONG' * (not row['is_right']) if row else 'FAILED'}", flush=True)
        if args.profile and row and "profile" in row:
            print(textwrap.indent(row["profile"], "    "), flush=True)
    for what, measured, most in targets(results, args.gpu):
        print(f"{what:56}{measured:8.2f}  at most {most:<6.3g}{'' if measured <= most else 'missed'}".rstrip())
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    return int(not all(row and row["is_right"] for row in results.values()))
