import re
import runpy
from pathlib import Path

import transformers
from tiny import save_lettered

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_new_method_fits_on_a_page_and_learns(tmp_path, monkeypatch, capsys):
    script, model = EXAMPLES / "new_method.py", save_lettered(tmp_path / "model", initializer_range=0.02)
    assert len(script.read_text().splitlines()) < 80
    flags = ["--steps", "8", "--learning_rate", "0.02", "--output_dir", str(tmp_path / "out")]
    monkeypatch.setattr("sys.argv", [script.name, model, *flags])
    runpy.run_path(str(script), run_name="__main__")
    lengths = list(map(float, re.findall(r"([\d.]+) tokens an answer", capsys.readouterr().out)))
    assert lengths[-1] < lengths[0] / 2
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.num_hidden_layers == 2
