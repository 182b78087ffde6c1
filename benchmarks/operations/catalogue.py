"""The kernel benchmarks and their sizes."""

from dataclasses import dataclass

Size = tuple[int, ...]
PROVIDERS = ("floor", "eager", "compile", "liger", "aten", "flash", "flex", "fla", "ours")
TIME_AND_MEMORY = [(mode, metric) for metric in ("time_ms", "peak_gib") for mode in ("forward", "backward", "both")]


@dataclass(frozen=True)
class Benchmark:
    case: str  # module:function in this package; it takes a size and returns a Case
    configuration: str
    sizes: tuple[Size, ...]
    tiny: Size
    peers: tuple[str, ...] = ("liger",)  # besides eager and compile
    cpu_time: bool = False
    gpu_peers: tuple[str, ...] = ()  # a tiny run leaves them out
    forward_peers: tuple[str, ...] = ()  # the GPU peers whose backward pass is left out
    compiles: bool = True  # Attention has flex instead, and a scan's loop would take minutes to compile.

    @property
    def providers(self) -> list[str]:
        always = ("eager", "ours") if self.cpu_time else ("floor", "eager", "compile", "ours")
        left_out = None if self.compiles else "compile"
        return [provider for provider in PROVIDERS if provider in always + self.peers and provider != left_out]

    @property
    def measurements(self) -> list[tuple[str, str]]:
        """Pairs of mode and metric."""
        if self.cpu_time:
            return [("both", "host_us"), ("no_grad", "host_us")]
        return TIME_AND_MEMORY

    def measurements_of(self, provider: str) -> list[tuple[str, str]]:
        if provider in self.forward_peers:
            return [("forward", "time_ms")]
        return [(mode, metric) for mode, metric in self.measurements if provider != "floor" or metric == "time_ms"]


ATTENTION = "bf16 causal batch x length x heads x kv heads x head size x median document x window x sinks"
BENCHMARKS = {
    "rms_norm": Benchmark(
        "norms:rms_norm",
        "bf16 rows x width",
        ((2048, 4096), (16384, 2304), (16384, 4096), (262144, 128)),
        (4, 32),
        ("liger", "aten"),
    ),
    "layer_norm": Benchmark(
        "norms:layer_norm",
        "bf16 rows x width",
        ((2048, 4096), (16384, 768), (16384, 4096)),
        (4, 32),
        ("liger", "aten"),
    ),
    "rope": Benchmark(
        "rotary:rope",
        "bf16 batch x length x heads x kv heads x head size",
        ((1, 2048, 32, 8, 128), (4, 2048, 32, 8, 64), (8, 2048, 32, 8, 128)),
        (1, 4, 2, 1, 16),
    ),
    "swiglu": Benchmark(
        "activations:swiglu", "bf16 rows x width", ((8192, 3072), (4096, 14336), (16384, 14336)), (4, 32)
    ),
    "geglu": Benchmark(
        "activations:geglu", "bf16 tanh rows x width", ((1024, 9216), (4096, 9216), (16384, 9216)), (4, 32)
    ),
    "activation": Benchmark(
        "activations:activation",
        "bf16 gelu_new rows x width",
        ((2048, 3072), (16384, 3072), (16384, 10240)),
        (4, 32),
        ("aten",),
    ),
    "cross_entropy": Benchmark(
        "losses:cross_entropy",
        "bf16 tokens x vocabulary",
        ((8192, 32000), (8192, 50257), (8192, 128256)),
        (4, 97),
        ("liger", "aten"),
    ),
    "fused_linear_cross_entropy": Benchmark(
        "losses:fused_linear_cross_entropy",
        "bf16 tokens x hidden x vocabulary",
        ((8192, 1024, 151936), (8192, 2048, 128256), (8192, 4096, 128256), (16384, 2048, 128256)),
        (4, 32, 97),
    ),
    **{
        name: Benchmark(
            f"losses:{name}",
            "bf16 tokens x hidden x teacher's hidden x vocabulary",
            ((4096, 1024, 2048, 151936), (8192, 2048, 4096, 128256)),
            (4, 32, 48, 97),
        )
        for name in ("fused_linear_kl_div", "fused_linear_jsd")
    },
    "lora": Benchmark(
        "adapters:lora",
        "bf16 tokens x in x out x rank",
        ((4096, 4096, 4096, 16), (4096, 4096, 14336, 16), (4096, 14336, 4096, 16)),
        (4, 32, 48, 16),
        (),
    ),
    "moe": Benchmark(
        "experts:moe",
        "bf16 tokens x hidden x mlp x experts x top k",
        ((2048, 2048, 768, 128, 8), (8192, 2048, 768, 128, 8), (4096, 4096, 14336, 8, 2)),
        (8, 32, 32, 4, 2),
    ),
    "attention": Benchmark(
        "attention:attention",
        ATTENTION,
        (
            (4, 2048, 16, 8, 128, 0, 0, 0),
            (1, 16384, 16, 8, 128, 400, 0, 0),
            (1, 16384, 32, 8, 64, 400, 0, 0),
            (1, 8192, 4, 1, 256, 0, 512, 0),
            (1, 4096, 64, 8, 64, 0, 128, 1),
            (1, 4096, 64, 8, 64, 0, 0, 1),
        ),
        (2, 20, 2, 1, 16, 6, 4, 1),
        (),
        gpu_peers=("flash", "flex"),
        compiles=False,
    ),
    "delta_rule": Benchmark(
        "scans:delta_rule",
        "bf16 batch x length x heads x key heads x key size x value size",
        ((2, 2048, 16, 16, 128, 128), (1, 8192, 32, 16, 128, 128), (4, 1024, 8, 8, 256, 64)),
        (1, 5, 2, 1, 16, 16),
        (),
        gpu_peers=("fla",),
        forward_peers=("fla",),  # it refuses backward on Hopper with Triton 3.4 to 3.7.0
        compiles=False,
    ),
    "ssm_scan": Benchmark(
        "scans:ssm_scan",
        "bf16 batch x length x heads x groups x state size x head size",
        ((1, 2048, 48, 1, 128, 64), (2, 2048, 128, 8, 128, 64)),
        (1, 5, 2, 1, 16, 16),
        (),
        compiles=False,
    ),
    "selective_scan": Benchmark(
        "scans:selective_scan",
        "bf16 batch x length x channels x state size",
        ((2, 512, 4096, 16),),
        (1, 5, 8, 4),
        (),
        compiles=False,
    ),
    "causal_conv": Benchmark(
        "scans:causal_conv",
        "bf16 silu batch x length x channels x taps",
        ((2, 2048, 6144, 4), (1, 8192, 3328, 4)),
        (1, 5, 8, 4),
        (),
        gpu_peers=("fla",),
    ),
    "attention_bias": Benchmark(
        "attention:with_bias",
        "bf16 batch x length x heads x head size x median row x learned bias (0 is causal ALiBi)",
        ((16, 1024, 12, 64, 300, 1), (8, 512, 32, 64, 0, 1), (4, 2048, 16, 128, 0, 0)),
        (2, 20, 2, 16, 6, 1),
        (),
        compiles=False,
    ),
    "attention_host": Benchmark(
        "attention:attention",
        ATTENTION,
        ((1, 128, 16, 8, 128, 50, 0, 0),),
        (1, 8, 2, 1, 16, 3, 0, 0),
        (),
        cpu_time=True,
        gpu_peers=("flash",),
    ),
    "rms_norm_host": Benchmark(
        "norms:rms_norm", "bf16 rows x width", ((1, 4096),), (1, 32), ("liger", "aten"), cpu_time=True
    ),
}
