"""TRL's callbacks give one process's results on several, also where the weights are sharded."""

import paired
import pytest
from plain import distance, flat_weights
from ranks import on_ranks
from tiny import save_lettered
from transformers import AutoModelForCausalLM, GenerationConfig

import burnish

PAIRS = [{"prompt": f"{n} is", "chosen": " odd", "rejected": " even"} for n in range(1, 25, 2)]


@pytest.mark.parametrize("parallel", [{}, {"fsdp": "full_shard"}])
def test_two_ranks_give_one_processs_average_and_table(parallel, tmp_path):
    folder = save_lettered(tmp_path / "model")

    def weights(path):
        return flat_weights(AutoModelForCausalLM.from_pretrained(path))

    def run(size, more):
        output_dir = tmp_path / str(size)

        def work():
            options = {"per_device_train_batch_size": 4 // size, "ref_model_sync_steps": 1, "beta": 1.0} | more
            reference = AutoModelForCausalLM.from_pretrained(folder)
            args = burnish.DPOConfig(str(output_dir), **paired.OPTIONS | options)
            callbacks = [burnish.BEMACallback(1), burnish.SyncRefModelCallback(reference, None)]
            trainer = burnish.DPOTrainer(folder, reference, args, None, PAIRS, PAIRS[:3], callbacks=callbacks)
            trainer.add_callback(logged := burnish.LogCompletionsCallback(trainer, GenerationConfig(), freq=1))
            trainer.train()
            trainer.save_model()
            return logged.table

        return on_ranks(size, work), [weights(output_dir / name) - weights(folder) for name in ("", "bema")]

    ([table], expected), (tables, found) = run(1, {}), run(2, parallel)
    assert len(table) == 9 and tables == [table, table]
    assert max(map(distance, found, expected)) < 1e-4 < 0.05 < distance(*expected)
