"""How long a round of tool calls takes when each of 64 episodes waits one second for its tool.

python benchmarks/waiting.py
"""

import tempfile
import time

from scripted import scripted_model
from workloads import TOKENIZER, arbitrary_reward

from burnish import GRPOConfig, GRPOTrainer

EPISODES, ROUNDS = 64, 3
calls = []


def look(word: str) -> str:
    """Look a word up.

    Args:
        word: The word.
    """
    start = time.perf_counter()
    time.sleep(1)
    calls.append((start, time.perf_counter()))
    return "found"


def main():
    with tempfile.TemporaryDirectory() as folder:
        shape = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
        model = scripted_model(f"{folder}/model", TOKENIZER, num_attention_heads=1, num_key_value_heads=1, **shape)
        sizes = {"per_device_train_batch_size": EPISODES, "max_tool_calling_iterations": ROUNDS, "max_steps": 1}
        rows = [{"prompt": [{"role": "user", "content": f"Question {number}"}]} for number in range(EPISODES)]
        config = GRPOConfig(folder, save_strategy="no", disable_tqdm=True, logging_strategy="no", **sizes)
        GRPOTrainer(model, arbitrary_reward, config, rows, tools=[look]).train()
    starts, ends = (sorted(times) for times in zip(*calls, strict=True))
    first, whole = ends[EPISODES - 1] - starts[0], ends[-1] - starts[0]
    print(f"{len(calls)} calls. The first round took {first:.2f} s; all {ROUNDS} and the turns between, {whole:.2f} s.")


if __name__ == "__main__":
    main()
