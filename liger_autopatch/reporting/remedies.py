"""What a user can do about each reason. Reasons are matched only when a report or the summary is written."""

from __future__ import annotations

import re

NOT_NEEDED = "none is needed"
NO_KERNEL = "none: no kernel computes this code"
UNKNOWN = "none is known; if this slows your job, send a bug report with this reason"
BUG_REPORT = "try a newer torch, and send a bug report with the output of liger-run --doctor"
# Each key lists phrases from reasons, separated by `|`. The first row with a phrase in the reason applies, so a cause
# comes before the general words that may introduce it.
REMEDIES = {
    "verification failed|failed their check|in its first replay|capture failed": BUG_REPORT,
    "could not be compiled|triton cannot be imported": "run liger-run --doctor, which checks what Triton needs",
    "not on a GPU": "move the model to a GPU; liger-run --doctor shows whether torch sees one",
    "float64": "use bf16, fp16 or fp32",
    "need Triton": "upgrade torch, which brings a newer Triton",
    "below compute capability|shared memory": "use a GPU of compute capability 8 or later, with more shared memory",
    # Other code is in the way.
    "has replaced it|is installed": "to get this kernel there instead, switch that package's own off",
    "under torch.compile| is compiled": "try the job without torch.compile, and keep the faster of the two",
    "ZeRO 3|weights are sharded": "if the model fits on each GPU, use DDP or ZeRO 2",
    "has a forward of its own": "remove that wrapper; if it is accelerate's, load the whole model on one GPU",
    "tensors are on both": "if the model fits on one GPU, load it without offloading",
    "has a hook|global hook|backward hook|a hook or a compiler|a hook on its": "remove the hook when it is not needed",
    "hooked or sharded|hooked, sharded": "use plain, LoRA or 4-bit layers of one dtype, with no hooks",
    "saved tensors go to hooks": "turn activation offloading off, and do not nest checkpoints",
    "selective checkpointing": "checkpoint whole layers, with no policy",
    "checkpointed by|whole model is checkpointed": "use transformers' own gradient checkpointing instead",
    "being traced|TorchFunctionMode is active|torch.func transform": "train outside the mode, tracer or transform",
    "has been replaced|is patched to call": "undo that patch, if the job can do without it",
    "CUDA graph of its own|CUDA graph is being captured": "try the job without its own capture, and keep the faster",
    "another stream": "call the model on one CUDA stream",
    "caching allocator": "take backend:cudaMallocAsync out of PYTORCH_CUDA_ALLOC_CONF",
    "deterministic algorithms": "turn torch.use_deterministic_algorithms off, unless runs must repeat bit for bit",
    "anomaly detection": "turn torch.autograd.set_detect_anomaly off",
    # The script asks for something that a kernel cannot give.
    "use_cache=False|checkpointed with a KV cache|reads the KV cache": "pass use_cache=False when training",
    "attention weights are asked for|weights have been read": "leave output_attentions off",
    "gets its router logits": "turn output_router_logits off, unless the auxiliary loss is needed",
    "gets its padded positions": "if only the loss is needed, write loss = model(**batch).loss",
    "labels are cut": "pass whole labels, without logits_to_keep; the fused loss builds no logits either way",
    "gradient reaches its padded": "mask the padded positions out of the loss",
    "padded position that has a loss": "set the label of each row's first real token to -100, or pad on the right",
    "read the padding before a token": "pad on the right",
    "mask has holes": "pass a mask of zeros and ones, with padding only at the ends of each row",
    "that transformers built|may have been edited|could have edited it|mask has no known structure": (
        "pass a 2D attention_mask, or position_ids for packed documents, and let the model build its mask"
    ),
    "is called directly": "call model(...), and not model.forward(...)",
    "which may use the padded positions": "move that code out of the model's call, or into the data collator",
    "full logits were needed|full logits are read": "the report's full_logits says what to write instead",
    "did not run nn.Linear's forward|head's weight is parametrised": "use a plain nn.Linear or LoRA layer as the head",
    "head's dtype": "give the head the dtype of the hidden states, or use autocast",
    # A setting of the model or its adapter has no kernel.
    "which was chosen for it|which may wait for the GPU|only SDPA, flash and eager": (
        'load the model with attn_implementation="sdpa"'
    ),
    "not flash-attn's own|not the one that its mask was built for|its flash attention is not": (
        'load the model with attn_implementation="sdpa"'
    ),
    "cu_seq_lens": "pass all of cu_seq_lens_q, cu_seq_lens_k, max_length_q and max_length_k, or only position_ids",
    "keys' padding to the queries": "upgrade transformers, since stock's results are wrong there",
    "backend of SDPA was chosen": "leave the choice of SDPA's backend to torch",
    "experts implementation was chosen": "load the model without experts_implementation",
    "it has dropout|adapters have dropout": "set that dropout to 0, if the job can do without it",
    "several adapters are active": "keep only one adapter active",
    "may not fit in its base layer's fp16": "train under autocast, or in bf16",
    "only a DynamicCache|cache is offloaded": "generate with the default cache",
    "needs attention to be selected": "add attention to LIGER_KERNELS",
    "do not recur often enough": "pad batches to a few lengths, as with pad_to_multiple_of=64, and keep one batch size",
    "share of the GPU's memory|ran out of memory": "leave more of the GPU's memory free, as with a smaller batch",
    "keep changing": "do not change the model's attributes or hooks at every step",
    "it logs|issues a warning": "remove that call from the forward, or use warning_once",
    "called once for each image|would need a dense mask": 'try attn_implementation="flash_attention_2"',
    "no match|written in the module's own forward|loops over the tokens": NO_KERNEL,
}
_PATTERNS = [(re.compile("|".join(map(re.escape, phrases.split("|")))), text) for phrases, text in REMEDIES.items()]


def remedy_for(reason: str) -> str:
    return next((remedy for pattern, remedy in _PATTERNS if pattern.search(reason)), UNKNOWN)
