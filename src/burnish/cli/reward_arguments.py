"""`--reward_funcs`: from stock names, `file.py:function` and dotted paths to the functions themselves."""

import ast
import functools
import inspect
import re
from dataclasses import dataclass
from typing import Any

from burnish.cli.arguments import option
from burnish.cli.user_code import find
from burnish.cli.values import did_you_mean
from burnish.errors import InputError

_FORMS = "Give a stock reward (accuracy_reward, think_format_reward), file.py:function or package.module.function."
NO_REWARDS = f"--reward_funcs is missing. {_FORMS} Or give --reward_model_name_or_path."


@dataclass
class RewardArguments:
    reward_funcs: list[str] | None = option(
        None, "Stock names such as accuracy_reward, file.py:function, or package.module.function."
    )
    reward_model_name_or_path: str | None = option(None, "A reward model, to be the first reward.")

    def trainer_arguments(self) -> dict[str, Any]:
        models = [self.reward_model_name_or_path] if self.reward_model_name_or_path else []
        return {"reward_funcs": [*models, *map(find_reward, self.reward_funcs or ())]}


def find_reward(spec: str) -> Any:
    if re.match(r"\w+(\(|$)", spec):
        return _stock(spec)
    return find("--reward_funcs", spec, forms=f"{_FORMS} A model goes in --reward_model_name_or_path.")


def _stock(spec: str) -> Any:
    """A stock reward, or the one that a stock factory makes. Literal arguments go in brackets, as in Python."""
    from burnish import rewards

    name = spec.partition("(")[0]
    if name not in rewards.__all__:
        raise InputError(f"--reward_funcs {spec} is unknown.{did_you_mean(name, rewards.__all__)} {_FORMS}")
    func, is_factory = getattr(rewards, name), name.startswith("get_")
    if spec == name and not is_factory:
        return func
    try:
        call = ast.parse(f"{name}()" if spec == name else spec, mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError("it is not one call")
        values = [ast.literal_eval(value) for value in call.args]
        named = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        if is_factory:
            return func(*values, **named)
        if values or not named.keys() <= inspect.signature(func).parameters.keys():
            raise TypeError("it takes only its own options, by name")
        return functools.partial(func, **named)
    except (SyntaxError, TypeError, ValueError) as error:
        raise InputError(
            f"--reward_funcs {spec}: {str(error).rstrip('.')}. Write its arguments as literals in brackets, "
            "as in 'get_cosine_scaled_reward(max_len=512)'."
        ) from error
