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
    size = 0
    for number, row in enumerate(cycle(problems)):
        turns = [("user", f"{number}. {row['question']}"), ("assistant", f"{number}. {row['answer']}")]
        yield (chat := {"messages": [{"role": role, "content": content} for role, content in turns]})
        if (size := size + len(json.dumps(chat))) > megabytes * 1e6:
            return


def write(path: Path, rows: Iterator[workloads.Row]) -> None:
    if path.suffix == ".parquet":
        batches = [pa.Table.from_pylist(batch) for batch in iter(lambda: list(islice(rows, 10000)), [])]
        return parquet.write_table(pa.concat_tables(batches), path, compression="none", row_group_size=10**7)
    with path.open("w") as file:
        file.write("[" * (path.suffix == ".json"))
        for number, row in enumerate(rows):
            file.write(("," if path.suffix == ".json" else "\n") * bool(number) + json.dumps(row))
        file.write("]" * (path.suffix == ".json"))


def main() -> None:
    parser = harness.parser(__doc__, repeats=1)
    workloads.add_data_flag(parser)
    parser.add_argument("files", nargs="*", default=["1.jsonl", "100.jsonl", "1000.jsonl", "1000.json", "1000.parquet"])
    args = parser.parse_args()
    if args.child:
        return write(path := Path(args.child), chats(workloads.gsm8k(args.gsm8k), int(path.stem)))
    with tempfile.TemporaryDirectory() as folder:
        # A real tokenizer and a tiny model, whose own peak cannot hide that of the data.
        AutoTokenizer.from_pretrained(harness.MODEL).save_pretrained(folder)
        config = LlamaConfig(vocab_size=49152, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        for name in args.files:
            subprocess.run([sys.executable, *sys.argv, "--child", data := f"{folder}/{name}"], check=True)
            line = f"-m isograd sft --model {folder} --data {data} --steps 1 --output {folder}/run --overwrite"
            started = time.perf_counter()
            subprocess.run([sys.executable, *line.split(), "--device", args.device], check=True, capture_output=True)
            seconds, speed = time.perf_counter() - started, json.loads(Path(folder, "run/speed.jsonl").read_text())
            size = os.path.getsize(data) / 1e6
            print(f"{name:13} {size:5.0f} MB: {seconds:6.1f} s, peak {speed['peak_memory_mib']:.0f} MiB", flush=True)
            os.remove(data)


if __name__ == "__main__":
    main()
