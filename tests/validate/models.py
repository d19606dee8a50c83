"""The models that `compare`'s limits are calibrated on. Each function gives one and its input."""

import io
import subprocess

import numpy as np
import porting
import scipy.io.wavfile
import scipy.signal
import torch
import transformers as hf
from sklearn.datasets import load_sample_images


def english(name, windows, length):
    """Tokens of text that every Python has: its own documentation."""
    from pydoc_data.topics import topics

    texts = [" ".join(topics[key].split())[:600] for key in sorted(topics)]
    rows = hf.AutoTokenizer.from_pretrained(name)(texts, truncation=True, max_length=length)
    return torch.tensor([row for row in rows.input_ids if len(row) == length][:windows])


def photographs(count, size):
    """Crops of scikit-learn's two sample images."""
    rng, images = np.random.default_rng(0), load_sample_images().images
    corners = rng.integers(0, (427 - size, 640 - size), (count, 2))
    crops = [images[i % 2][y : y + size, x : x + size] for i, (y, x) in enumerate(corners)]
    return (torch.tensor(np.stack(crops)).permute(0, 3, 1, 2).contiguous() / 255 - 0.45) / 0.225


SENTENCE = "The quick brown fox jumps over the lazy dog."


def speech(name):
    """SENTENCE as espeak-ng says it, in the form that a model takes."""
    wave = subprocess.run(["espeak-ng", "--stdout", SENTENCE], capture_output=True, check=True)
    rate, samples = scipy.io.wavfile.read(io.BytesIO(wave.stdout))
    samples = scipy.signal.resample_poly(samples / 2**15, 16_000, rate)
    extract = hf.AutoFeatureExtractor.from_pretrained(name)
    return dict(extract(samples, sampling_rate=16_000, return_tensors="pt"))


def trained(kind, name, **config):
    return kind.from_pretrained(name, dtype=torch.float32, **config)


def gpt2(name="openai-community/gpt2"):
    model = trained(hf.AutoModelForCausalLM, name, activation_function="gelu_pytorch_tanh")
    return model, english(name, 2, 48)


def distilgpt2():
    return gpt2("distilbert/distilgpt2")


def smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return trained(hf.AutoModelForCausalLM, name), english(name, 2, 32)


def sentiment():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return trained(hf.AutoModelForSequenceClassification, name), english(name, 12, 12)


def resnet50():
    return trained(hf.AutoModelForImageClassification, "microsoft/resnet-50"), photographs(4, 128)


def vit():
    model = trained(hf.AutoModelForImageClassification, "google/vit-base-patch16-224")
    return model, photographs(1, 224)


def wav2vec2():
    name = "facebook/wav2vec2-base-960h"
    return trained(hf.AutoModelForCTC, name), speech(name)


def whisper():
    name = "openai/whisper-tiny"
    tokens = hf.AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt").input_ids
    return trained(hf.AutoModelForSpeechSeq2Seq, name), speech(name) | {"decoder_input_ids": tokens}


def reranker():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    passages = english(name, 32, 16)
    # Half of the passages begin with their query, so that the scores have a wide range.
    queries = passages[:16, :6].repeat(2, 1)
    tokens = torch.cat([queries, passages[:, -1:], passages[:, 1:]], dim=1)
    inputs = {"input_ids": tokens, "token_type_ids": (torch.arange(22) > 6).long().repeat(32, 1)}
    return trained(hf.AutoModelForSequenceClassification, name), inputs


def named_entities():
    name = "dslim/bert-base-NER"
    return trained(hf.AutoModelForTokenClassification, name), english(name, 2, 32)


def t5():
    name = "google-t5/t5-small"
    tokens = english(name, 2, 24)
    inputs = {"input_ids": tokens, "decoder_input_ids": tokens.roll(1, dims=1)}
    return trained(hf.AutoModelForSeq2SeqLM, name), inputs


def fresh_block():
    return porting.OneBlock(), torch.randint(1003, (8, 32))


def fresh_gpt2():
    sizes = {"n_embd": 256, "n_layer": 6, "n_head": 4, "vocab_size": 5000}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(**sizes, activation_function="gelu_pytorch_tanh")
    return hf.GPT2LMHeadModel(config), torch.randint(5000, (2, 48))


def fresh_cnn():
    return porting.small_cnn(), photographs(64, 16)


def fresh_vit():
    sizes = {"hidden_size": 192, "num_hidden_layers": 6, "num_attention_heads": 3}
    config = hf.ViTConfig(**sizes, intermediate_size=768, image_size=64, num_labels=100)
    return hf.ViTForImageClassification(config), photographs(8, 64)


MODELS = {
    "fresh one-block MLP": fresh_block,
    "fresh CNN": fresh_cnn,
    "fresh GPT-2": fresh_gpt2,
    "fresh ViT": fresh_vit,
    "distilgpt2": distilgpt2,
    "GPT-2": gpt2,
    "ResNet-50": resnet50,
    "DistilBERT SST-2": sentiment,
    "SmolLM2-135M": smollm2,
    "ViT-B/16": vit,
    "wav2vec2-base": wav2vec2,
    "Whisper tiny": whisper,
    "MiniLM reranker": reranker,
    # These two had no part in choosing the limits.
    "BERT NER": named_entities,
    "T5 small": t5,
}
