"""The few changes that Python code needs on the stand-in. null_cuda.py has every interpreter run this as it starts.

Each is made when its module is imported, so that a process imports no more than it would on a real card.
"""

import importlib.util
import sys
import warnings


def _torch(torch):
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN has no stand-in
    # torch refuses CUDA in the forks of a process that has counted its cards. This driver has no state to lose.
    torch._C._cuda_getDeviceCount = lambda: 1
    warnings.filterwarnings("ignore", r"\s*Online softmax")


def _backbone(backbone):
    """The probe of a model's head reads logits, and they are zero here. It still runs, but the config answers."""
    probe = backbone._probe_head

    def probe_head(model, head):
        projection, vocab_size = probe(model, head)
        if model.device.type == "cuda":
            softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
            projection = backbone.Projection(head, softcap=softcap)
        return projection, vocab_size

    backbone._probe_head = probe_head


class _AfterImport:
    def __init__(self, changes):
        self._changes, self._finding = changes, False

    def find_spec(self, name, path, target=None):
        if name not in self._changes or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._changes[name](module))
        return spec


sys.meta_path.insert(0, _AfterImport({"torch": _torch, "burnish.model.backbone": _backbone}))
