"""The language-model heads at real sizes, forward and backward, against building the logits."""

import itertools
from dataclasses import replace
from functools import partial

from benchmarks import inputs, options
from benchmarks.cases import CASES, Case
from benchmarks.cells import Cell, warm_up
from benchmarks.checks import TOLERANCE
from benchmarks.frameworks.base import as_tuple
from benchmarks.harness import OURS, PLAIN, Measurements, answered
from benchmarks.shapes import VOCABULARY, Shape

METHOD = """Shapes are tokens x features x classes. Plain is the framework's product, upcast to
float32, and then its own code. Time and memory are from one run, after a small warm-up. Memory is
the peak beyond the inputs and their gradients; JAX's is from XLA's analysis. `linear_log_prob` also
gives the entropy, and KL's teacher is frozen. "ignored" skips 80% of the tokens, and "many" adds
twenty losses of four tokens before one backward pass. On a GPU the weight is trained, the shapes
are those of four models, and the times are from many runs, as in the grid."""
FUNCTIONS = {
    "cross_entropy": CASES["linear_cross_entropy"],
    "log_prob": CASES["linear_log_prob:return_entropy"],
    "kl_divergence": CASES["linear_kl_divergence"],
}
# For each kind of work: its features, and its tokens in each dtype.
WORKS = {
    "trainable": (2048, {"bfloat16": [1024, 4096], "float32": [1024]}),
    "frozen": (2048, {"bfloat16": [1024, 4096], "float32": [1024]}),
    "ignored": (2048, {"bfloat16": [1024]}),
    "narrow": (256, {"float32": [4096]}),
    "few": (2048, {"bfloat16": [4]}),
    "many": (256, {"float32": [80]}),
}
# Tokens, features and classes: GPT-2, Llama 3.2 1B, Gemma 2 2B (with a cap), and Llama 3.1 8B.
MODELS = [
    (8192, 768, 50_257),
    (8192, 2048, 128_256),
    (4096, 2304, 256_000),
    (32_768, 4096, 128_256),
]
FEW_LABELS = inputs.Input(partial(inputs.labels, ignored=0.8))
FEW_TOKENS = inputs.Input(lambda shape: FEW_LABELS.make(shape) != inputs.IGNORE)
CHUNK = 256  # PyTorch's default here is a few tokens a chunk, which rereads the weight far more.


def add_arguments(parser):
    options.add_filter(parser, "--function", FUNCTIONS)
    options.add_filter(parser, "--work", WORKS)
    options.add_filter(parser, "--interface", ["torch", "compile", "jax"], ["torch", "jax"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options.add_filter(parser, "--dtype", TOLERANCE)
    parser.add_argument("--tokens", nargs="+", type=int, help="instead of each work's own")
    parser.add_argument("--classes", type=int, default=VOCABULARY)
    parser.add_argument("--chunked", action="store_true", help="also PyTorch's chunked loss")
    parser.add_argument("--no-plain", action="store_true", help="run only logitkit")
    parser.add_argument("--memory-only", action="store_true", help="compile JAX, and do not run it")


def case_for(function, work):
    case = FUNCTIONS[function]
    arguments, settings = case.arguments, case.options
    if work == "frozen":
        arguments = tuple(inputs.frozen(a) if a == inputs.WEIGHT else a for a in arguments)
    if work == "ignored" and function == "kl_divergence":
        settings = {"token_mask": FEW_TOKENS}
    elif work == "ignored":
        arguments = (*arguments[:2], FEW_LABELS)
        settings = settings | {"ignore_index": inputs.IGNORE}
    return Case(case.function, arguments, settings, work)


def many_losses(function):
    def total(*arrays, **settings):
        def loss(start):  # The weights are the odd arguments.
            piece = [x if n % 2 else x[start : start + 4] for n, x in enumerate(arrays)]
            return as_tuple(function(*piece, **settings))

        losses = map(loss, range(0, len(arrays[0]), 4))
        return tuple(map(sum, zip(*losses, strict=True)))

    return total


def chunked(cell):
    import torch

    settings = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=CHUNK, chunking_method=None)
    return cell.bind(partial(torch.nn.functional.linear_cross_entropy, options=settings))


def contenders(cell, arguments):
    work = cell.case.variant
    wrap = {"wrap": many_losses} if work == "many" else {}
    builders = {OURS: partial(cell.ours, **wrap)}
    if not arguments.no_plain:
        builders[PLAIN] = partial(cell.plain, **wrap)
    is_loss = (cell.case.function, cell.interface) == ("linear_cross_entropy", "torch")
    if arguments.chunked and is_loss and work != "many":
        builders["chunked"] = partial(chunked, cell)
    return builders


def measure(cell, arguments):
    found, framework, check, answers = Measurements(), cell.framework, cell.check(), {}
    warm_up(cell)
    if cell.interface != "jax":
        small = replace(cell, shape=Shape((16, 512), features=cell.shape.features))
        if not answered(contenders(small, arguments), check, framework, found):
            return found
    learned = [argument for argument in cell.case.arguments if argument.learned]
    gradient_bytes = sum(framework.value(a, cell.shape, cell.dtype).nbytes for a in learned)
    for name, build in contenders(cell, arguments).items():
        try:
            call = build()
            peak = framework.known_memory(call)
            if not (peak and arguments.memory_only):
                framework.settle()
                results, found.seconds[name], peak = framework.once(call)
                answers[name] = check.digest(results)
                del results
            found.memory[name] = max(0, peak - gradient_bytes)
        except Exception as error:
            found.fail(name, error)
            if name == OURS:
                break
    found.problems += check.disagreements(answers)
    return found


def gpu_jobs(arguments):
    for interface, name, (tokens, features, classes) in itertools.product(
        arguments.interface, arguments.function, MODELS
    ):
        case, shape = FUNCTIONS[name], Shape((tokens, classes), features=features)
        if classes == 256_000:
            case = replace(case, options=case.options | {"softcap": 30.0})
        cell = Cell(case, interface, shape, "bfloat16", gradient=True, device="cuda")
        yield cell.labels | {"Shape": f"{tokens}x{features}x{classes}"}, partial(cell.measure, 1.0)


def jobs(arguments):
    if arguments.device == "cuda":
        yield from gpu_jobs(arguments)
        return
    for interface, work, dtype in itertools.product(
        arguments.interface, arguments.work, arguments.dtype
    ):
        features, lengths = WORKS[work]
        if dtype not in lengths:
            continue
        for tokens, name in itertools.product(
            arguments.tokens or lengths[dtype], arguments.function
        ):
            shape = Shape((tokens, arguments.classes), features=features)
            cell = Cell(case_for(name, work), interface, shape, dtype, gradient=True)
            labels = cell.labels | {"Shape": f"{tokens}x{features}x{arguments.classes}"}
            yield labels, partial(measure, cell, arguments)
