"""Write the data that the example configs train on: python examples/sums.py [FOLDER]"""

import json
import random
import sys
from pathlib import Path

from isograd.demo import addition

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/sums")
folder.mkdir(parents=True, exist_ok=True)
addition.write(folder, seed=0)  # train.jsonl and held_out.jsonl: a chat `prompt` and its `answer`

chance = random.Random(0)
for split in ("train", "held_out"):
    rows = [json.loads(line) for line in (folder / f"{split}.jsonl").read_text().splitlines()]
    solved = [{"prompt": row["prompt"], "completion": row["answer"]} for row in rows]
    wrong = [str(int(row["answer"]) + chance.choice([-10, -2, -1, 1, 2, 10])) for row in rows]
    pairs = [{"prompt": r["prompt"], "chosen": r["answer"], "rejected": w} for r, w in zip(rows, wrong, strict=True)]
    for name, records in (("solved", solved), ("pairs", pairs)):
        (folder / f"{split}_{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
