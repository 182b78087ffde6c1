"""What a user can do about each reason. Reasons are matched only when a report or the summary is written."""

from __future__ import annotations

import re

NOT_NEEDED = "none is needed"
NO_KERNEL = "none: no kernel computes this code"
OTHER_SIZES = "none: the kernel does not take tensors of this size or layout"
OWN_CODE = "none: the model's own code rules this feature out, and nothing needs doing"
UNKNOWN = "none is known"
NOTHING_TO_DO = (NOT_NEEDED, NO_KERNEL, OTHER_SIZES, OWN_CODE)
BUG_REPORT = "try a newer torch, and send a bug report with the output of liger-run --doctor"
# Each key lists phrases from reasons, separated by `|`. The first row with a phrase in the reason applies, so a cause
# comes before the general words that may introduce it.
REMEDIES = {
    "verification failed|failed their check|its first replay|capture failed|did not match that code": BUG_REPORT,
    "could not be compiled|could not be checked|triton cannot be imported": (
        "run liger-run --doctor, which checks what Triton needs"
    ),
    "not on a GPU": "move the model to a GPU; liger-run --doctor shows whether torch sees one",
    "float64": "use bf16, fp16 or fp32",
    "need Triton": "upgrade torch, which brings a newer Triton",
    "below compute capability|shared memory": "use a GPU of compute capability 8 or later, with more shared memory",
    # Other code is in the way.
    "has replaced it|is installed": "to get this kernel there instead, switch that package's own off",
    "under torch.compile| is compiled": "try the job without torch.compile, and keep the faster of the two",
    "this release of DeepSpeed": "install DeepSpeed 0.20, or use DDP or FSDP",
    "under tensor parallel|under expert parallel|DTensor": (
        "if each layer fits on one GPU, use FSDP or DDP in place of tensor or expert parallel"
    ),
    "under DeepSpeed|ZeRO 3": "use FSDP in place of DeepSpeed, or DDP if the model fits on each GPU",
    "under FSDP": "give FSDP whole layers to shard, and not their parts",
    "weights are sharded": "if the model fits on each GPU, use DDP",
    "has a forward of its own": "remove that wrapper; if it is accelerate's, load the whole model on one GPU",
    "tensors are on both": "if the model fits on one GPU, load it without offloading",
    "has a hook|global hook|backward hook|a hook on its": "remove the hook when it is not needed",
    "a hook or a compiler": "remove the hook, or try without torch.compile",
    "layers do not get a mask": "let the model build its mask from a 2D attention_mask, outside torch.compile",
    "hooked or sharded|hooked, sharded": (
        "use plain, LoRA or 4-bit layers of one dtype, with no hooks; under ZeRO 3 or tensor parallel there is none"
    ),
    "saved tensors go to hooks": "turn activation offloading off, and do not nest checkpoints",
    "a torch mode or a tracer": "checkpoint whole layers, with no policy, and train outside any torch mode or tracer",
    "selective checkpointing": "checkpoint whole layers, with no policy",
    "checkpointed by|whole model is checkpointed": "use transformers' own gradient checkpointing instead",
    "being traced|TorchFunctionMode is active|torch.func transform": "train outside the mode, tracer or transform",
    "has been replaced|is patched to call": "undo that patch, if the job can do without it",
    "CUDA graph of its own|CUDA graph is being captured": "try the job without its own capture, and keep the faster",
    "graph was being captured|while a CUDA graph is captured": "run one step before the job's own capture",
    "Python profiler": "time the job without the profiler",
    "is a tensor subclass|not a plain tensor": "if the job can do without them, use plain tensors and weights",
    "may have been edited, or": "let the model build its mask, and keep the model and its inputs on one GPU",
    "and its input on|queries are on|on another device": "keep the model and its inputs on one GPU",
    "keys' padding to the queries": "upgrade transformers, since stock's results are wrong there",
    "this release|source file is not|source cannot be read|cannot be told apart": (
        "install a release of that library that docs/stacks.md lists as tested, with its source files"
    ),
    "another stream": "call the model on one CUDA stream",
    "caching allocator": "take backend:cudaMallocAsync out of PYTORCH_CUDA_ALLOC_CONF",
    "deterministic algorithms": "turn torch.use_deterministic_algorithms off, unless runs must repeat bit for bit",
    "anomaly detection": "turn torch.autograd.set_detect_anomaly off",
    # The script asks for something that a kernel cannot give.
    "use_cache=False|checkpointed with a KV cache|reads the KV cache"
    "|KV cache holds earlier|entry of its KV cache": "pass use_cache=False when training, if the job can do without",
    "attention weights are asked for|weights have been read": "leave output_attentions off",
    "gets its router logits": "turn output_router_logits off, unless the auxiliary loss is needed",
    "gets its padded positions": (
        "keep only the loss, as in loss = model(**batch).loss; use DDP, not DataParallel; generate with a cache"
    ),
    "labels are cut": "pass whole labels, without logits_to_keep; the fused loss builds no logits either way",
    "gradient reaches its padded": "mask the padded positions out of the loss",
    "padded position that has a loss": "set the label of each row's first real token to -100, or pad on the right",
    "read the padding before a token": "pad on the right",
    "mask has holes": "pass a mask of zeros and ones, with padding only at the ends of each row",
    "that transformers built|did not build|not the one that its layers get"
    "|could have edited it|mask has no known structure": (
        "pass a 2D attention_mask, or position_ids for packed documents, and let the model build its mask"
    ),
    "is called directly": "call model(...), and not model.forward(...)",
    "which may use the padded positions": "move that code out of the model's call, or into the data collator",
    "full logits were needed|full logits are read": "the report's full_logits says what to write instead",
    "did not run nn.Linear's forward|head's weight is parametrised": "use a plain nn.Linear or LoRA layer as the head",
    "head's dtype": "give the head the dtype of the hidden states, or use autocast",
    "the script gets its|the script gets results": "leave output_hidden_states and output_attentions off",
    "prefix lies in different columns": "pad on the right, or freeze the position embeddings",
    "row is all padding": "leave empty examples out of the data",
    "logits themselves|checkpointed apart from the head": "take the loss beside the head, with no hook on the logits",
    "logits went through|logits were written to|combined with the logits|logits are reduced|ties between rows"
    "|the index is|the index does not|no token is asked": "reduce the logits first, as cross_entropy and gather do",
    "one class index|class weights are fused|label smoothing or the": (
        "give cross_entropy one class index for each token, and no class weights"
    ),
    "truncated distribution": "leave top_k, top_p and min_p out of the log-probabilities, if the job can do without",
    "batch that is not finite": "find what makes the batch's values infinite or NaN",
    # A setting of the model or its adapter has no kernel.
    "which was chosen for it|which may wait for the GPU|only SDPA, flash and eager": (
        'load the model with attn_implementation="sdpa"'
    ),
    "its eager attention runs stock|attention backend was chosen"
    "|not flash-attn's own|not the one that its mask was built for|its flash attention is not": (
        'load the model with attn_implementation="sdpa"'
    ),
    "cu_seq_lens": "pass all of cu_seq_lens_q, cu_seq_lens_k, max_length_q and max_length_k, or only position_ids",
    "backend of SDPA was chosen": "leave the choice of SDPA's backend to torch",
    "experts implementation was chosen": "load the model without experts_implementation",
    "has dropout|have dropout|adapters' dropout|its dropout": "set that dropout to 0, if the job can do without it",
    "several adapters are active": "keep only one adapter active",
    "adapters' dtypes or scales": "give the adapters one dtype, and one ratio of alpha to rank",
    "head's adapter is not": "use plain LoRA on the head, or no adapter there, and keep lora in LIGER_KERNELS",
    "weight needs a cast|queries, keys and values are|casts its inputs": (
        "load the model in the dtype that autocast computes in"
    ),
    "experts do not run on|experts that moe computes": "keep moe in LIGER_KERNELS, and see its own reason",
    "finds its documents inside": (
        "pass cu_seq_lens_q and the like, as return_flash_attn_kwargs=True makes a collator do"
    ),
    "`forward` that is not patched": "select the kernels for the whole model, as LIGER_KERNELS=all does",
    "has a kernel for it": "install the package that the reason names",
    "may not fit in its base layer's fp16": "train under autocast, or in bf16",
    "only a DynamicCache|cache is offloaded|part of the cache is a|assisted generation": (
        "generate with the default cache, and without an assistant model"
    ),
    "must run at every token": "remove that hook or wrapper while generating",
    "needs attention to be selected": "add attention to LIGER_KERNELS",
    "do not recur often enough": "pad batches to a few lengths, as with pad_to_multiple_of=64, and keep one batch size",
    "share of the GPU's memory|much of the graphs' memory|ran out of memory": (
        "leave more of the GPU's memory free, as with a smaller batch"
    ),
    "did not repay their capture": "generate longer texts at one batch size, on a model that is not sharded",
    "keep changing": "do not change the model's attributes or hooks at every step",
    "it logs|it prints|issues a warning": "remove that call from the forward, or use warning_once",
    "called once for each image|would need a dense mask": 'try attn_implementation="flash_attention_2"',
    # Nothing is lost: there is no work, or the call follows a choice whose own reason is reported.
    "batch is empty|rows are empty|inside a replayed layer|first run under checkpointing|call is over"
    "|merged, disabled or absent|first layer cannot share|rows hold packed documents": NOT_NEEDED,
    # The kernels compute other things.
    "no match|written in the module's own forward|loops over the tokens|has no kernel|its numbers differ|it also runs"
    "|not the known ones|usual one|not the default one|not two matmuls|than a bias|only flash attention takes"
    "|cos or sin|than its kind suggests|cannot follow its code|a small example": NO_KERNEL,
    "not fit|takes at most|outside the kernel's|out of range|the limit is|2**31|of up to|in shape|shapes "
    "|not broadcast|not adjacent|not contiguous|nested or sparse|dense tensor|gaps in memory|differ in number"
    "|a large tensor": OTHER_SIZES,
    # The rest describes the model's code, from its effects and its results to the way that it treats tokens.
    "cannot be watched|cannot be guarded|stand-ins|be recorded|not recorded|to record|it writes to|it edits|it imports"
    "|it builds|it asks|it calls|it uses|it reads|it passes|it gives|it saves|an effect|gradients on or off|it leaves"
    "|backward pass of its own|not set yet|will change itself|changes its modules|keeps statistics|random numbers"
    "|it waits for|could not be captured|dry run|runs custom code|collected outside|cannot be computed": OWN_CODE,
    "it returns|it takes|it is given|first argument|its argument|own code reads|other arguments"
    "|its results|is sparse|could overwrite"
    "|does not read|another path|another shape|batch's shape|batch's size|branches on a size|stack of layers"
    "|always run|its layers take no|none of its layers|other positions": OWN_CODE,
    "across tokens|across rows|each token|rows of tokens|other tokens|mixes padding|between the rows|its mask"
    "|its attention|cross attention|encoder's|segments|scans|its scan|its cache|the cache|cached|does not cache"
    "|adds a bias|flat row|line up|sees no key|its layers get|mask ends before": OWN_CODE,
}
_LACKING = re.compile(r"torch \S+ has no ")  # The version stands between this reason's words.
_PATTERNS = [(re.compile("|".join(map(re.escape, phrases.split("|")))), text) for phrases, text in REMEDIES.items()]


def remedy_for(reason: str) -> str:
    if _LACKING.match(reason):
        return "use a release of torch that docs/stacks.md lists as tested"
    return next((remedy for pattern, remedy in _PATTERNS if pattern.search(reason)), UNKNOWN)
