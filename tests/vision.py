"""Tiny models that take images, each with its family's own processor, and images that code draws."""

import io
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import Mock, patch

import numpy as np
import torch
import transformers
from PIL import Image

from tests import families, tiny

NAMES = ["smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "mistral3"]
# These load their whole processor only beside torchvision, which does not import beside every build of torch.
NEED_TORCHVISION = {"qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma4"}
IMAGE, START, END, BREAK = "<image>", "<start>", "<stop>", "<break>"
SMOLVLM_TOKENS = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
VOCAB = tiny.VOCAB + 12
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}PLACE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def png(seed, size=(48, 36)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def _class(module, name):
    return getattr(import_module(f"transformers.models.{module}"), name)


def _tokenizer(name):
    place = {"gemma3": START}.get(name, START + IMAGE + END if name.startswith("qwen") else IMAGE)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny.tokenizer().backend_tokenizer,
        eos_token="<|im_end|>",
        pad_token="<pad>",
        chat_template=TEMPLATE.replace("PLACE", place),
        extra_special_tokens={"image_token": IMAGE, "boi_token": START, "eoi_token": END, "break_token": BREAK}
        | {f"other_{at}_token": token for at, token in enumerate(SMOLVLM_TOKENS)}
        | {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"},
    )


def processor(name):
    """It lacks the part for videos."""
    tokenizer = _tokenizer(name)
    options = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    if name == "smolvlm":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        images = _class("idefics3.image_processing_pil_idefics3", "Idefics3ImageProcessorPil")(**sizes)
        return transformers.Idefics3Processor(images, image_seq_len=4, **options)
    if name == "gemma3":
        images = _class("gemma3.image_processing_pil_gemma3", "Gemma3ImageProcessorPil")(size=(28, 28))
        return transformers.Gemma3Processor(images, image_seq_length=4, **options)
    with patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        if name == "mistral3":
            sizes = {"size": {"longest_edge": 56}, "patch_size": 28}
            images = _class("pixtral.image_processing_pil_pixtral", "PixtralImageProcessorPil")(**sizes)
            tokens = {"image_token": IMAGE, "image_break_token": BREAK, "image_end_token": END}
            return transformers.PixtralProcessor(images, patch_size=14, spatial_merge_size=2, **tokens, **options)
        if name == "gemma4":
            sizes = {"patch_size": 2, "max_soft_tokens": 70, "pooling_kernel_size": 3}
            images = _class("gemma4.image_processing_pil_gemma4", "Gemma4ImageProcessorPil")(**sizes)
            options["video_processor"] = None
            return transformers.Gemma4Processor(transformers.Gemma4AudioFeatureExtractor(), images, **options)
        sizes = {"patch_size": 2, "size": {"shortest_edge": 16, "longest_edge": 400}}
        images = _class("qwen2_vl.image_processing_pil_qwen2_vl", "Qwen2VLImageProcessorPil")(**sizes)
        options["video_processor"] = None
        whole = transformers.Qwen2_5_VLProcessor if name == "qwen2_5_vl" else transformers.Qwen3VLProcessor
        return whole(images, **options)


def model(name):
    token = _tokenizer(name).convert_tokens_to_ids(IMAGE)
    if name == "smolvlm":
        tower = families.TOWER | {"image_size": 16, "patch_size": 4}
        outer = {"vision_config": tower, "scale_factor": 2, "image_token_id": token, "pad_token_id": 0}
        return families._build("Idefics3ForConditionalGeneration", {"model_type": "llama"}, outer, vocab_size=VOCAB)
    text = {"vocab_size": VOCAB}
    if name == "gemma4":
        text |= {"vocab_size_per_layer_input": VOCAB, "use_bidirectional_attention": "vision"}
    class_name, own_text, outer = families.FAMILIES[name].args
    outer = outer | {"image_token_index" if name in ("gemma3", "mistral3") else "image_token_id": token}
    larger = {"gemma4": {"position_embedding_size": 64}, "mistral3": {"image_size": 56}}.get(name, {})
    built = families._build(class_name, own_text, outer | {"vision_config": outer["vision_config"] | larger}, **text)
    if name == "gemma3":  # it starts as zeros, behind which all images look alike
        weight = built.model.multi_modal_projector.mm_input_projection_weight
        torch.nn.init.normal_(weight, std=0.3, generator=torch.Generator().manual_seed(0))
    return built


def save(folder, name="smolvlm"):
    model(name).save_pretrained(folder)
    whole = processor(name)
    if name in NEED_TORCHVISION:  # a processor that lacks its part for videos cannot be saved whole
        whole.tokenizer.save_pretrained(folder)
        whole.image_processor.save_pretrained(folder)
    else:
        whole.save_pretrained(folder)
    return str(folder)


@contextmanager
def without_videos():
    """Let `AutoProcessor` load the real processors without torchvision, which only their part for videos needs."""
    videos = Mock(**{"from_pretrained.return_value": None})
    with (
        patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"),
        patch("transformers.models.auto.video_processing_auto.AutoVideoProcessor", videos),
        patch.object(transformers, "AutoVideoProcessor", videos),
    ):
        yield


def pairs(folder, count, without=()):
    """Rows with the same words, each with an image of its own beside the data, apart from those in `without`."""
    rows = []
    for at, row in enumerate(tiny.pairs(count)):
        (folder / f"{at}.png").write_bytes(png(at))
        rows.append(row | ({} if at in without else {"prompt": "Look.", "image": f"{at}.png"}))
    return rows
