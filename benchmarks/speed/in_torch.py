"""The same architectures under torch.compile, for an interpreter that has no TensorFlow.

The weights are PyTorch's own, so the answers are checked against its eager FP32 model.
"""

import torch

from benchmarks import library
from benchmarks.speed.worker import Runner

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_EAGER = {"attn_implementation": "eager"}  # These have no other attention.
_FAMILIES = {
    "hf_bert": ("Bert", {}),
    "hf_minilm": ("Bert", {}),
    "hf_albert": ("Albert", {}),
    "hf_mpnet": ("MPNet", _EAGER),
    "hf_deberta": ("DebertaV2", _EAGER | library.DEBERTA),
    "hf_wav2vec2": ("Wav2Vec2", {"apply_spec_augment": False}),
    "hub_llama": ("Llama", {}),
}


class Compiled(Runner):
    clients = 1  # Its CUDA graphs belong to the thread that recorded them.

    def __init__(self, function, batches, expected, bucketed):
        super().__init__(batches, bucketed)
        self._function, self.expected = function, expected

    def placed(self, batch):
        return _tensors(batch, torch.float16)

    def call(self, request, wait):
        output = self._function(**request)
        return output.cpu().numpy() if wait else None


class Served(torch.nn.Module):
    """With the inputs and the result of the model's twin in benchmarks/library.py."""

    def __init__(self, name, size):
        super().__init__()
        self.name, self.model = name, _model(name, size)

    def forward(self, images=None, ids=None, mask=None, samples=None):
        if self.name in ("resnet50", "convnext", "efficientnet"):
            found = self.model(images)
            return getattr(found, "logits", found).float()
        if self.name == "detector":
            anchors = self.model(images).permute(0, 2, 3, 1).reshape(len(images), -1, 4 + 20)
            return _suppressed(anchors.sigmoid().float())
        if self.name == "hf_vit":
            return self.model(pixel_values=images).last_hidden_state[:, 0].float()
        found = self.model(samples) if ids is None else self.model(ids, attention_mask=mask)
        if self.name == "hf_bert":
            return found.pooler_output.float()
        states = found.last_hidden_state.float()
        if self.name in ("hf_minilm", "hf_mpnet"):
            return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return states[:, 0] if self.name in ("hf_albert", "hf_deberta") else states.mean(1)


@torch.compiler.disable
def _suppressed(anchors):
    """The scores of each image's 100 best detections, as torchvision's own detectors find them."""
    import torchvision

    corners = anchors[..., :2] + anchors.new_tensor(library.anchor_cells(anchors.shape[1]))
    boxes = torch.cat([corners, corners + anchors[..., 2:4]], -1)
    classes = torch.arange(20, device=anchors.device).repeat(anchors.shape[1])
    best = anchors.new_zeros(len(anchors), 100)
    for row, own, scores in zip(best, boxes, anchors[..., 4:].flatten(1), strict=True):
        kept = torchvision.ops.batched_nms(own.repeat_interleave(20, 0), scores, classes, 0.5)
        row[: len(kept)] = scores[kept[:100]]
    return best


def compiled(case, _name):
    import torch._inductor.config
    import transformers

    if _DEVICE == "cpu" and not case.small:
        raise RuntimeError("This PyTorch sees no GPU")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch._inductor.config.freezing = True
    torch._dynamo.config.recompile_limit = 64  # One for each bucket.
    model, workloads = Served(case.model, case.size).eval().to(_DEVICE), case.workloads()
    expected = {
        key: [model(**_tensors(batch, torch.float32)).cpu().numpy() for batch in batches]
        for key, batches in workloads.items()
    }
    model = model.half().to(memory_format=torch.channels_last)
    torch.cuda.empty_cache()
    function = torch.compile(model, mode="reduce-overhead", dynamic=False)
    runners = {k: Compiled(function, workloads[k], expected[k], case.bucketed) for k in workloads}
    versions = {"torch": torch.__version__, "torch's transformers": transformers.__version__}
    return runners, versions | {"torch's device": _DEVICE}


def _model(name, size):
    import transformers

    if name == "resnet50":
        import torchvision

        return torchvision.models.resnet50()
    if name == "efficientnet":
        import timm

        return _with_statistics(timm.create_model("tf_efficientnetv2_b0"), size)
    if name == "detector":
        import torchvision

        features, head = (
            torchvision.models.mobilenet_v2().features,
            torch.nn.Conv2d(1280, 144, 3, 1, 1),
        )
        return _with_statistics(torch.nn.Sequential(features, head), size)
    if name == "convnext":
        config = transformers.ConvNextConfig(num_labels=1000)
        return transformers.ConvNextForImageClassification(config)
    settings = {"num_hidden_layers": size.layers, "num_attention_heads": size.heads}
    settings |= {"hidden_size": size.width, "attn_implementation": "sdpa"}
    words = {"vocab_size": size.vocabulary, "use_cache": False}
    if name == "hf_gpt2":
        return transformers.GPT2Model(transformers.GPT2Config(**settings, **words))
    settings["intermediate_size"] = 4 * size.width
    if name in _FAMILIES:
        family, own = _FAMILIES[name]
        if name == "hf_minilm":
            own = library.minilm_sizes(size)
        elif name == "hub_llama":
            own = {"num_key_value_heads": size.heads // 2}
        config = getattr(transformers, f"{family}Config")(**settings | words | own)
        return getattr(transformers, f"{family}Model")(config)
    # Compiled, it makes a mask that hides nothing, for which PyTorch computes attention in FP32.
    from transformers.models.vit import modeling_vit

    modeling_vit.create_bidirectional_mask = lambda *_, **__: None
    config = transformers.ViTConfig(**settings, image_size=size.side)
    return transformers.ViTModel(config, add_pooling_layer=False)


def _with_statistics(model, size):
    """Give the norms one batch's statistics. With their defaults the signal dies out."""
    for module in model.modules():
        module.momentum = 1.0
    model(torch.randn(8, 3, size.side, size.side))
    return model


def _tensors(batch, floats):
    """An NHWC image, seen as NCHW, is in the channels-last format."""
    if "images" in batch:
        images = torch.from_numpy(batch["images"]).to(_DEVICE).to(floats)
        return {"images": images.permute(0, 3, 1, 2)}
    dtype = floats if "samples" in batch else torch.int64
    return {name: torch.from_numpy(array).to(_DEVICE, dtype) for name, array in batch.items()}
