"""The first step of `isograd sft` on ever larger files of chats: the time to reach it, and the peak memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import harness
import pyarrow as pa
import workloads
from pyarrow import parquet
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig


def chats(problems: list[workloads.Row], megabytes: int) -> Iterator[workloads.Row]:
    """Numbered chats, until their JSON has this size."""
    size = 0
    for number, row in enumerate(cycle(problems)):
        turns = [("user", f"{number}. {row['question']}"), ("assistant", f"{number}. {row['answer']}")]
        chat = {"messages": [{"role": role, "content": content} for role, content in turns]}
        yield chat
        size += len(json.dumps(chat))
        if size > megabytes * 1e6:
            return


def write(path: Path, rows: Iterator[workloads.Row]) -> None:
    """As Parquet, a JSON array or JSONL, by the file's ending."""
    if path.suffix == ".parquet":
        tables = []
        while batch := list(islice(rows, 10000)):
            tables.append(pa.Table.from_pylist(batch))
        parquet.write_table(pa.concat_tables(tables), path, compression="none", row_group_size=10**7)
        return
    opening, separator, closing = ("[", ",", "]") if path.suffix == ".json" else ("", "\n", "")
    with path.open("w") as file:
        file.write(opening + json.dumps(next(rows)))
        for row in rows:
            file.write(separator + json.dumps(row))
        file.write(closing)


def save_tiny_model(folder: str) -> str:
    """Save a real tokenizer and a tiny model, whose own peak cannot hide that of the data."""
    AutoTokenizer.from_pretrained(harness.MODEL).save_pretrained(folder)
    config = LlamaConfig(vocab_size=49152, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def main() -> None:
    """Each file is named by its size in megabytes. A child process writes it, so that this one stays small."""
    parser = harness.parser(__doc__, repeats=1)
    workloads.add_data_flag(parser)
    parser.add_argument("files", nargs="*", default=["1.jsonl", "100.jsonl", "1000.jsonl", "1000.json", "1000.parquet"])
    args = parser.parse_args()
    if args.child:
        path = Path(args.child)
        write(path, chats(workloads.gsm8k(args.gsm8k), int(path.stem)))
        return
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ISOGRAD_CACHE"] = save_tiny_model(folder)
        for name in args.files:
            data = f"{folder}/{name}"
            subprocess.run([sys.executable, *sys.argv, "--child", data], check=True)
            line = f"-m isograd sft --model {folder} --data {data} --steps 1 --output {folder}/run --overwrite"
            started = time.perf_counter()
            subprocess.run([sys.executable, *line.split(), "--device", args.device], check=True, capture_output=True)
            seconds = time.perf_counter() - started
            speed = json.loads(Path(folder, "run/speed.jsonl").read_text())
            size = os.path.getsize(data) / 1e6
            print(f"{name:13} {size:5.0f} MB: {seconds:6.1f} s, peak {speed['peak_memory_mib']:.0f} MiB", flush=True)
            os.remove(data)


if __name__ == "__main__":
    main()
