"""The same architectures under torch.compile, for an interpreter that has no TensorFlow.

The weights are PyTorch's own, so the answers are checked against its eager FP32 model.
"""

import torch

from benchmarks.speed.worker import Runner

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Compiled(Runner):
    def __init__(self, function, batches, expected):
        super().__init__(batches)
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

    def forward(self, images=None, ids=None, mask=None):
        if self.name == "resnet50":
            return self.model(images).float()
        if self.name == "hf_vit":
            return self.model(pixel_values=images).last_hidden_state[:, 0].float()
        found = self.model(input_ids=ids, attention_mask=mask)
        if self.name == "hf_bert":
            return found.pooler_output.float()
        return found.last_hidden_state.float().mean(1)


def compiled(case, _name):
    import torch._inductor.config
    import transformers

    if _DEVICE == "cpu" and not case.small:
        raise RuntimeError("This PyTorch sees no GPU")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch._inductor.config.freezing = True
    model, workloads = Served(case.model, case.size).eval().to(_DEVICE), case.workloads()
    expected = {
        key: [model(**_tensors(batch, torch.float32)).cpu().numpy() for batch in batches]
        for key, batches in workloads.items()
    }
    model = model.half().to(memory_format=torch.channels_last)
    torch.cuda.empty_cache()
    function = torch.compile(model, mode="reduce-overhead", dynamic=False)
    runners = {key: Compiled(function, workloads[key], expected[key]) for key in workloads}
    versions = {"torch": torch.__version__, "torch's transformers": transformers.__version__}
    return runners, versions | {"torch's device": _DEVICE}


def _model(name, size):
    import transformers

    if name == "resnet50":
        import torchvision

        return torchvision.models.resnet50()
    settings = {"num_hidden_layers": size.layers, "num_attention_heads": size.heads}
    settings |= {"hidden_size": size.width, "attn_implementation": "sdpa"}
    words = {"vocab_size": size.vocabulary, "use_cache": False}
    if name == "hf_gpt2":
        return transformers.GPT2Model(transformers.GPT2Config(**settings, **words))
    settings["intermediate_size"] = 4 * size.width
    if name == "hf_bert":
        return transformers.BertModel(transformers.BertConfig(**settings, **words))
    # Compiled, it makes a mask that hides nothing, for which PyTorch computes attention in FP32.
    from transformers.models.vit import modeling_vit

    modeling_vit.create_bidirectional_mask = lambda *_, **__: None
    config = transformers.ViTConfig(**settings, image_size=size.side)
    return transformers.ViTModel(config, add_pooling_layer=False)


def _tensors(batch, floats):
    """An NHWC image, seen as NCHW, is in the channels-last format."""
    if "images" in batch:
        images = torch.from_numpy(batch["images"]).to(_DEVICE).to(floats)
        return {"images": images.permute(0, 3, 1, 2)}
    return {name: torch.from_numpy(array).to(_DEVICE, torch.int64) for name, array in batch.items()}
