"""Finds the teacher models that a trainer is given, checks that they share its vocabulary, and loads them."""

import os
from collections.abc import Mapping
from typing import Any

from burnish.chat import Chat
from burnish.chat.loading import load_processing_class, name_of, tokenizer_of
from burnish.configs.base import BaseConfig
from burnish.configs.distillation import TeacherOptions
from burnish.configs.loading import load_options
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.runtime.hub import pick_hub_options
from burnish.runtime.logs import warn_once

ONLY = "teacher"  # the name of a teacher that is not one of a dict


def name_for(teacher_id: Any) -> str:
    """The teacher's name among the learner's weights, and in metrics."""
    return f"teacher/{teacher_id}"


class Teachers:
    def __init__(self, teacher_model: Any, args: BaseConfig) -> None:
        assert isinstance(args, TeacherOptions) and not isinstance(args.teacher_model_init_kwargs, str)
        named = args.teacher_model_name_or_path
        if teacher_model is None:
            teacher_model = named
        elif named is not None and name_of(teacher_model) != os.fspath(named):
            raise InputError("teacher_model and teacher_model_name_or_path name different teachers. Give only one.")
        self.routed = isinstance(teacher_model, Mapping)
        if teacher_model is None or (self.routed and not teacher_model):
            raise InputError("There is no teacher. Give teacher_model, or set teacher_model_name_or_path.")
        self.models = {name_for(k): m for k, m in teacher_model.items()} if self.routed else {ONLY: teacher_model}
        self._options = dict(args.teacher_model_init_kwargs or {})
        self._trusted = self._options.pop("trust_remote_code", False) is True or load_options(args)[1]
        if args.teacher_model_revision is not None:
            self._options["revision"] = args.teacher_model_revision

    def check_tokenizers(self, chat: Chat) -> None:
        """Refuse a teacher to which an id stands for another token than to the student."""
        ours = _tokens_by_id(chat.processing_class)
        for name, model in self.models.items():
            try:
                hub = pick_hub_options(self._options)
                theirs = _tokens_by_id(load_processing_class(model, trust_remote_code=self._trusted, **hub))
            except InputError as error:
                if "trust_remote_code" in str(error):
                    raise
                warn_once(f"No tokenizer was found for the {name} model, so only the vocabularies' sizes are compared.")
                continue
            if differing := sorted(token for token in ours.keys() & theirs.keys() if ours[token] != theirs[token]):
                raise InputError(
                    f"The {name} model has another vocabulary: {len(differing)} ids differ, such as {differing[0]}, "
                    f"which is {theirs[differing[0]]!r} to it and {ours[differing[0]]!r} to the student. "
                    "Use two models with the same tokenizer."
                )
            if unshared := ours.keys() ^ theirs.keys():
                warn_once(f"{len(unshared)} ids are in only one of the student's and the {name} model's tokenizers.")

    def attach(self, learner: Learner) -> None:
        for name, model in self.models.items():
            options = None
            if isinstance(model, str | os.PathLike):  # a frozen model needs no fp32 masters
                options = {"dtype": learner.policy.dtype} | self._options
            elif self._options:
                warn_once("teacher_model_init_kwargs and teacher_model_revision do not apply to a loaded teacher.")
            learner.attach(name, model, trust_remote_code=self._trusted, model_init_kwargs=options)


def _tokens_by_id(processing_class: Any) -> dict[int, str]:
    return {token: text for text, token in tokenizer_of(processing_class).get_vocab().items()}
