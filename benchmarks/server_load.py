"""Many samples at once through the Tinker SDK, from a server with few open files, while a second client trains."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import harness
import psutil
from server import remote_step, running_server, save_tiny_model, tinker

ROWS = [{"input_ids": list(range(5, 25)), "labels": list(range(5, 25))}]
NEW_TOKENS = 200


def run(samples: int, samplers: int, open_files: int, folder: Path) -> bool:
    model = str(folder / "model")
    save_tiny_model(model)
    limited = ["sh", "-c", f'ulimit -n {open_files} && exec "$@"', "sh"]  # the soft limit and the hard one
    with running_server(model, "cpu", limited) as (url, process, log):
        busy, other = tinker.ServiceClient(base_url=url), tinker.ServiceClient(base_url=url)
        clients = [busy.create_sampling_client(base_model=model).result() for _ in range(samplers)]
        prompt = tinker.ModelInput.from_ints([5, 6])
        params = tinker.SamplingParams(max_tokens=NEW_TOKENS, stop=[])
        futures = [clients[number % samplers].sample(prompt, 1, params) for number in range(samples)]

        trainer = other.create_lora_training_client(model, rank=8).result()
        steps_meanwhile, most_open_files = 0, 0
        while True:
            remote_step(trainer, ROWS)
            if all(future.future().done() for future in futures):
                break
            steps_meanwhile += 1
            most_open_files = max(most_open_files, process.num_fds())
            time.sleep(0.1)

        failures = [error for future in futures if (error := future.future().exception())]
        answers = [future.result().sequences[0] for future in futures if not future.future().exception()]
        answered = sum(len(answer.tokens) == NEW_TOKENS for answer in answers)
        print(
            f"sampling clients: {samplers}; answered: {answered} of {samples}; "
            f"steps of the second client meanwhile: {steps_meanwhile}; "
            f"most open files seen: {most_open_files}, under the limits {process.rlimit(psutil.RLIMIT_NOFILE)}; "
            f"lines in the server's log: {len(log.read_text().splitlines())}",
            flush=True,
        )
        if failures:
            print(f"the first failure: {failures[0]!r}")
        for service in (busy, other):
            service.close("success").result()
    return answered == samples and steps_meanwhile > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--open-files", type=int, default=1024)
    # The SDK holds back what one sampling client has over the server's limit. Spread over 20, none is held back.
    parser.add_argument("--samplers", type=int, nargs="+", default=[1, 20])
    arguments = parser.parse_args()
    print(harness.versions("tinker"))
    with tempfile.TemporaryDirectory() as name:
        passed = [run(arguments.samples, count, arguments.open_files, Path(name)) for count in arguments.samplers]
    sys.exit(not all(passed))
