"""A call with packed documents is accepted only if the model isolates them."""

import copy
import pickle

import pytest
import torch
import transformers

import flashpos as fp
from families import (
    PACKINGS,
    build_family_model,
    build_packing_model,
    check_packing,
    count_function_calls,
    make_family_config,
)
from flashpos import hf
from flashpos.hf.attention import isolation
from support import DEVICE
from tiny_models import assert_outputs_close, make_tiny_model

INPUT_IDS = torch.randint(3, 48, (1, 9), generator=torch.Generator().manual_seed(0)).to(DEVICE)
DOCUMENT_LENGTHS = [4, 5]
POSITIONS = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]], device=DEVICE)
SEQ_IDX = (POSITIONS == 0).cumsum(1).int()
CU_SEQLENS = torch.tensor([0, 4, 9], dtype=torch.int32, device=DEVICE)
LEAK_MESSAGE = "cannot take packed documents.*mixes them outside attention"
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def build_model(model_type, implementation="fused_position", auto_class=transformers.AutoModel, **overrides):
    hf.register()
    layer_fields = {} if model_type in ("modernbert", "qwen2_vl_text") else {"num_hidden_layers": 1}
    config = make_family_config(model_type, **layer_fields, **overrides)
    return build_family_model(config, implementation, auto_class).to(DEVICE)


def run_documents_separately(model, first_position=0):
    """Run each document in its own call, and concatenate the outputs."""
    documents = zip(
        INPUT_IDS.split(DOCUMENT_LENGTHS, 1), (POSITIONS + first_position).split(DOCUMENT_LENGTHS, 1), strict=True
    )
    return torch.cat([model(input_ids, position_ids=positions)[0] for input_ids, positions in documents], 1)


class TokenShift(torch.nn.Module):
    """Adds the previous token, with a weight that starts at 0 as an adapter's does."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.weight = inner, torch.nn.Parameter(torch.zeros((), device=DEVICE))

    def forward(self, x):
        return self.inner(x) + self.weight * torch.nn.functional.pad(x, (0, 0, 1, -1))


class UserModel(transformers.PreTrainedModel):
    """A family that transformers does not have. It passes no marker to its decoder."""

    config_class = transformers.OlmoConfig

    def __init__(self, config, mixer):
        super().__init__(config)
        self.decoder, self.mixer = transformers.OlmoModel(config), mixer
        self.bigrams = torch.nn.Embedding(config.vocab_size, config.hidden_size)
        self.post_init()

    def forward(self, tokens, seq_idx=None, position_ids=None):
        x = self.decoder(tokens).last_hidden_state
        previous = torch.nn.functional.pad(x, (0, 0, 1, -1))
        match self.mixer:
            case "shift":
                return x + previous
            case "bigrams":
                return x + self.bigrams((tokens + tokens.roll(1, 1)) % len(self.bigrams.weight))
            case "shift within seq_idx":
                is_same_document = True if seq_idx is None else (seq_idx == seq_idx.roll(1, 1))[..., None]
                return x + previous.where(torch.as_tensor(is_same_document, device=x.device), 0)
        return x


def build_user_model(mixer):
    hf.register()
    config = make_family_config("olmo", num_hidden_layers=1, attn_implementation="fused_position")
    return UserModel(config, mixer).to(DEVICE).eval()


@pytest.mark.parametrize(
    ("model_type", "category", "expected"),
    [
        ("stablelm", "decoder", "isolated"),
        ("marian", "decoder", "isolated"),
        ("modernbert", "encoder", "isolated"),
        ("distilbert", "encoder", "isolated"),
        ("jamba", "decoder", "rejected"),
        ("minimax", "decoder", "rejected"),
        ("recurrent_gemma", "decoder", "rejected"),
        ("mobilebert", "encoder", "rejected"),
        ("bart", "encoder-decoder", "rejected"),
    ],
)
def test_sampled_families_isolate_or_reject_every_packing(model_type, category, expected):
    model = build_packing_model(model_type, category).to(DEVICE)
    results = {name: check_packing(model, name, is_causal=category != "encoder")[0] for name in PACKINGS}
    assert results == dict.fromkeys(PACKINGS, expected)


def test_check_packing_detects_a_leak():
    assert check_packing(build_model("olmo", "eager"), "seq_idx")[0] == "leaks"


@pytest.mark.parametrize(("model_type", "first_position"), [("modernbert", 0), ("bert", 0), ("roberta", 2)])
def test_packed_encoder_outputs_and_gradients_match_separate_calls(device, model_type, first_position):
    def compute_output_and_gradient(model, output):
        (gradient,) = torch.autograd.grad(output.sin().sum(), model.get_input_embeddings().weight)
        return output, gradient.to(DEVICE)

    fused, eager = build_model(model_type).to(device), build_model(model_type, "eager")
    actual = fused(INPUT_IDS.to(device), position_ids=POSITIONS.to(device) + first_position)[0].to(DEVICE)
    expected = run_documents_separately(eager, first_position)
    assert_outputs_close(compute_output_and_gradient(fused, actual), compute_output_and_gradient(eager, expected))


@pytest.mark.parametrize("window", [None, (3, 3)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("backend", ["kernels", "sm90_kernel"])
def test_nan_stays_within_its_document_in_the_kernels(request, backend, causal, window):
    """The isolation probe relies on this."""
    request.getfixturevalue(backend)
    cu_seqlens = torch.tensor([0, 13, 150, 169], dtype=torch.int32, device=DEVICE)
    q, k, v = torch.randn(3, 169, 1, 64, device=DEVICE).half()
    q[13:150] = k[13:150] = v[13:150] = torch.nan
    out = fp.packed_attention(
        q, k, v, cu_seqlens, cu_seqlens, causal=causal, window=window and (3, None if causal else 3)
    )
    assert out.isnan().equal(q.isnan())


@torch.no_grad()
@pytest.mark.parametrize(
    "positions", [[8, 7, 6, 5, 4, 3, 2, 1, 0], [3, 0, 2, 1, 8, 7, 4, 6, 5], [2, 3, 4, 5, 6, 7, 1, 1, 1]]
)
def test_permuted_or_padded_encoder_positions_mark_no_documents(positions):
    positions = torch.tensor([positions], device=DEVICE)
    models = (build_model("roberta", implementation) for implementation in ("fused_position", "eager"))
    assert_outputs_close(
        *(model(INPUT_IDS, position_ids=positions, attention_mask=torch.ones_like(INPUT_IDS))[0] for model in models)
    )


@torch.no_grad()
def test_multi_axis_positions_restart_only_at_zero():
    fused, eager = (build_model("qwen2_vl_text", implementation) for implementation in ("fused_position", "eager"))
    image_positions = torch.tensor(
        [[0, 1, 1, 1, 1, 3, 4, 5, 6], [0, 1, 1, 2, 2, 3, 4, 5, 6], [0, 1, 2, 1, 2, 3, 4, 5, 6]]
    )
    assert_outputs_close(
        *(model(INPUT_IDS, position_ids=image_positions[:, None].to(DEVICE))[0] for model in (fused, eager))
    )
    for num_axes in (3, 4):
        assert_outputs_close(
            fused(INPUT_IDS, position_ids=POSITIONS.expand(num_axes, 1, 9))[0], run_documents_separately(eager)
        )


@torch.no_grad()
def test_only_the_first_packed_call_runs_the_probe():
    model, mask = build_model("stablelm"), (torch.arange(9, device=DEVICE) >= 3).long()[None]
    with count_function_calls((isolation, "_run_probe")) as probe_calls:
        model(INPUT_IDS, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
        model(INPUT_IDS, cu_seq_lens_q=CU_SEQLENS[::2])
        hf.patch(make_tiny_model("llama"))(INPUT_IDS, position_ids=POSITIONS)
        assert not probe_calls
        for _ in range(2):
            model(INPUT_IDS, position_ids=POSITIONS)
        assert len(probe_calls) == 1


@torch.no_grad()
@pytest.mark.parametrize("mixer", ["shift", "bigrams", "shift within seq_idx"])
def test_a_user_defined_model_that_mixes_tokens_is_rejected(mixer):
    model = build_user_model(mixer)
    model(INPUT_IDS, position_ids=torch.arange(9, device=DEVICE)[None])
    with pytest.raises(ValueError, match=LEAK_MESSAGE):
        model(INPUT_IDS, None, POSITIONS)


@torch.no_grad()
@pytest.mark.parametrize("mixer", [None, "shift within seq_idx"])
def test_a_user_defined_model_that_isolates_documents_is_accepted(mixer):
    model = build_user_model(mixer)
    expected = torch.cat([model(document) for document in INPUT_IDS.split(DOCUMENT_LENGTHS, 1)], 1)
    assert_outputs_close(model(INPUT_IDS, SEQ_IDX, POSITIONS), expected)


def test_markers_must_agree_if_a_layer_reads_one():
    with pytest.raises(ValueError, match="unless each of position_ids, seq_idx marks all of them"):
        build_user_model("shift within seq_idx")(INPUT_IDS, torch.zeros_like(SEQ_IDX), POSITIONS)


@pytest.mark.parametrize("model_type", ["olmo", "llama"])
def test_a_mixing_layer_added_later_is_rejected_while_its_weight_is_zero(model_type):
    model = build_model(model_type)
    model(INPUT_IDS, position_ids=POSITIONS)
    model.layers[0].mlp = TokenShift(model.layers[0].mlp)
    with pytest.raises(ValueError, match=LEAK_MESSAGE):
        model(INPUT_IDS, position_ids=POSITIONS)


def test_a_head_that_pools_all_documents_is_rejected():
    auto_class = transformers.AutoModelForSequenceClassification
    with pytest.raises(ValueError, match=LEAK_MESSAGE):
        build_model("modernbert", auto_class=auto_class, classifier_pooling="mean")(INPUT_IDS, position_ids=POSITIONS)


def test_position_jumps_that_transformers_splits_at_are_rejected_in_a_hybrid_model():
    model = build_packing_model("jamba", "decoder").to(DEVICE)
    with pytest.raises(ValueError, match=LEAK_MESSAGE):
        model(INPUT_IDS, position_ids=INPUT_IDS.sort().values.cumsum(1), use_cache=False)


@torch.no_grad()
@pytest.mark.parametrize("selection_method", ["config", "setter", "pickle"])
def test_each_way_to_select_the_implementation_is_guarded(selection_method):
    eager = build_model("stablelm", "eager")
    model = (
        pickle.loads(pickle.dumps(build_model("stablelm"))) if selection_method == "pickle" else copy.deepcopy(eager)
    )
    if selection_method == "config":
        model.config._attn_implementation = "fused_position"
    elif selection_method == "setter":
        model.set_attn_implementation("fused_position")
    assert_outputs_close(model.forward(INPUT_IDS, cu_seq_lens_q=CU_SEQLENS)[0], run_documents_separately(eager))


@torch.no_grad()
def test_a_cache_or_a_mask_that_joins_documents_is_rejected():
    model = build_model("stablelm", auto_class=transformers.AutoModelForCausalLM)
    with pytest.raises(ValueError, match="attention_mask that lets them attend to each other"):
        model(INPUT_IDS, seq_idx=SEQ_IDX, attention_mask=torch.ones(1, 1, 9, 9, dtype=torch.bool, device=DEVICE).tril())
    for markers, message in (({}, "need an empty cache"), ({"seq_idx": SEQ_IDX}, "holds packed documents")):
        cache_name, cache = list(model(INPUT_IDS, **markers).items())[1]
        # Exactly one of the two calls is packed.
        second_markers = {} if markers else {"seq_idx": SEQ_IDX}
        with pytest.raises(ValueError, match=message):
            model(INPUT_IDS, **{cache_name: cache}, **second_markers)


def test_the_probe_changes_no_random_state_statistics_or_autocast_gradients():
    model = build_model("olmo", attention_dropout=0.5).train()
    model.register_buffer("running_sum", torch.zeros((), device=DEVICE))

    def update_running_sum(module, args, output):
        model.running_sum.add_(output.detach().sum())

    model.norm.register_forward_hook(update_running_sum)
    results = []
    for _ in range(2):  # Only the first call probe_calls.
        torch.manual_seed(0)
        model.running_sum.zero_()
        with torch.autocast(DEVICE, torch.bfloat16):
            output = model(INPUT_IDS, position_ids=POSITIONS)[0]
        gradients = torch.autograd.grad(output.sin().sum(), [*model.parameters()])
        results.append((output, model.running_sum.clone(), gradients))
    assert_outputs_close(*results)


@torch.no_grad()
def test_compiled_calls_are_isolated_or_fail():
    model = build_model("stablelm")
    compiled = torch.compile(model, backend="eager", fullgraph=torch.__version__ >= "2.14")
    assert_outputs_close(
        compiled(INPUT_IDS, cu_seq_lens_q=CU_SEQLENS, use_cache=False)[0], run_documents_separately(model)
    )
    compiled = torch.compile(build_user_model("shift"), backend="eager")
    compiled(INPUT_IDS, torch.zeros_like(SEQ_IDX))
    if DEVICE == "cpu":  # A device assert on a GPU invalidates the CUDA context.
        with pytest.raises((ValueError, RuntimeError), match=LEAK_MESSAGE):
            compiled(INPUT_IDS, SEQ_IDX)
