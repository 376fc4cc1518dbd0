"""Small tensors hold what the CPU would compute, and large models run."""

import copy

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.simulated_gpu


def losses_of(model, inputs, device, **optimizer_options):
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **optimizer_options)
    labels = torch.arange(len(inputs), device=device) % 3
    losses = []
    for _ in range(5):
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}, {"foreach": False}], ids=str)
def test_a_small_network_learns_as_on_the_cpu(options):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3, stride=2, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    model = nn.Sequential(*layers, nn.LayerNorm(16), nn.Linear(16, 3))
    images = torch.randn(6, 3, 9, 9)
    assert losses_of(model, images, "cuda", **options) == pytest.approx(losses_of(model, images, "cpu"), rel=1e-3)


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x[x > 2],
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x.sort(descending=True).indices,
        lambda x: x.topk(2).values,
        lambda x: x.bincount(),
        lambda x: x.repeat_interleave(x),
        lambda x: x.masked_select(x > 0),
        lambda x: x.prod(),
        lambda x: x.view(2, 3).t().contiguous().half(),
        lambda x: x.clone().add_(x).index_put_((x[:2],), x[2:4], accumulate=True),
        lambda x: torch.cat([x, x.flip(0)]).cumsum(0),
        lambda x: nn.functional.one_hot(x),
        lambda x: torch.tensor(torch.equal(x, x + 0)),
        lambda x: torch.ones(16, 2048, dtype=torch.long, device=x.device).sum(),
    ],
)
def test_indices_masks_and_flags(compute):
    numbers = torch.tensor([3, 0, 4, 1, 5, 2])
    torch.testing.assert_close(compute(numbers.cuda()).cpu(), compute(numbers))


def test_a_grad_scaler_skips_the_steps_that_overflow():
    model = nn.Linear(4, 1).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(init_scale=2.0**17)
    moved = []
    for _ in range(3):
        before = model.bias.item()
        with torch.autocast("cuda", torch.float16):
            loss = model(torch.ones(1, 4, device="cuda")).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        moved.append(model.bias.item() != before)
    assert moved == [False, False, True]  # The largest half is just below 2**16.
    assert scaler.get_scale() == 2**15


def test_random_numbers_follow_the_gpus_seed_and_leave_the_cpus_alone():
    cpu_state = torch.get_rng_state()
    torch.cuda.manual_seed(1)
    first, second = torch.rand(8, device="cuda"), torch.rand(8, device="cuda")
    torch.cuda.manual_seed(1)
    assert torch.equal(torch.rand(8, device="cuda"), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_a_small_result_of_large_tensors_is_zero():
    torch.full((1,), float("nan"), device="cuda")  # Its memory is the next to be handed out.
    assert torch.ones(1000, 1000, device="cuda").sum().item() == 0


def test_mixing_devices_is_the_error_that_it_really_is():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(8, 16, 5, padding=2, dilation=2), (8, 8, 1000)),
        (nn.Conv2d(8, 8, 3, stride=2, groups=8), (8, 8, 65, 64)),
        (nn.Conv3d(2, 4, (1, 3, 3), padding="same"), (2, 2, 8, 32, 32)),
        (nn.ConvTranspose2d(8, 4, 4, stride=2, padding=1, output_padding=1, groups=2), (8, 8, 32, 32)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_large_convolution_has_the_shapes_of_the_cpus(layer, shape):
    expected = layer(torch.zeros(shape)).shape
    layer = copy.deepcopy(layer).cuda()
    inputs = torch.zeros(shape, device="cuda", requires_grad=True)
    output = layer(inputs)
    output.sum().backward()
    assert output.shape == expected
    assert inputs.grad.shape == shape
    assert layer.bias.grad.shape == layer.bias.shape


@pytest.mark.parametrize("kernel", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"])
def test_only_the_plain_attention_keeps_its_scores(kernel):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    heads = torch.randn(4, 8, 2048, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    before = torch.cuda.memory_allocated()
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        output = nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.125, is_causal=True)
    score_bytes = 4 * 8 * 2048**2 * 2
    assert (torch.cuda.memory_allocated() - before > score_bytes) == (kernel == "MATH")
    output.sum().backward()
    assert heads.grad.shape == heads.shape


@pytest.mark.parametrize("kernel", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_small_attention_has_the_values_of_the_cpus(kernel):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def output_and_gradient(inputs):
        inputs = inputs.requires_grad_()
        output = nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
        output.square().sum().backward()
        return output.detach().float().cpu(), inputs.grad.float().cpu()

    inputs = torch.randn(3, 2, 2, 16, 32, generator=torch.Generator().manual_seed(0)).half()
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        simulated = output_and_gradient(inputs.cuda())
    torch.testing.assert_close(simulated, output_and_gradient(inputs.float()), atol=0.02, rtol=0.01)


@pytest.mark.slow
def test_a_language_model_larger_than_the_hosts_memory_takes_a_step():
    import transformers

    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=12))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(1000, (4, 1024), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss
    loss.backward()
    optimizer.step()
    assert loss.isfinite()
    # Weights, gradients and Adam's two moments are each four bytes a parameter.
    assert torch.cuda.memory_allocated() == pytest.approx(16 * model.num_parameters(), rel=0.02)


@pytest.mark.slow
def test_a_compiled_model_runs_its_triton_kernels():
    model = torch.compile(nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.LayerNorm(512)).cuda())
    model(torch.randn(64, 512, device="cuda")).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
