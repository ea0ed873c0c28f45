"""LoRA adapters that PEFT makes and saves."""

import copy
import warnings

import peft
import torch


def save_adapter(folder, model, base=None, **options):
    """Wraps a copy of a Transformers model, gives all that would be trained random values, and returns it.

    `base` is what the adapter's config is to name.
    """
    model = copy.deepcopy(model)
    model.name_or_path = model.config.name_or_path = str(base or "")
    generator = torch.Generator().manual_seed(1)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | options)).eval()
        for name, parameter in adapted.named_parameters():
            if parameter.requires_grad:
                noise = 0.1 * torch.randn(parameter.shape, generator=generator)
                parameter.copy_(noise if ".lora_A" in name or ".lora_embedding" in name else parameter + noise)
        adapted.save_pretrained(folder)
    return adapted
