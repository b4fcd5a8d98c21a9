import pytest
import torch
from trl.trainer import sft_trainer

from burnish.data.collators import DataCollatorForLanguageModeling

PLAIN = [{"input_ids": [1, 2, 3], "labels": [1, -100, 3]}, {"input_ids": [4, 5]}]
PACKED = [{"input_ids": [1, 2, 3, 4], "seq_lengths": [3, 1]}, {"input_ids": [4, 5], "seq_lengths": [2]}]


@pytest.mark.parametrize("rows", [PLAIN, PACKED, PLAIN * 8])
@pytest.mark.parametrize("multiple", [None, 8])
@pytest.mark.parametrize("options", [{}, {"padding_free": True}, {"return_position_ids": True}])
def test_the_batch_is_trls(rows, multiple, options):
    found, expected = (
        collator(9, pad_to_multiple_of=multiple, **options)(rows)
        for collator in (DataCollatorForLanguageModeling, sft_trainer.DataCollatorForLanguageModeling)
    )
    torch.testing.assert_close(found, expected)
