names: [AttentionConfig, AttentionContext, DPMetadata, ForwardContext, ForwardMode,
  GridInfo, PackedLoader, PackedTrainer, PackedTrainingArguments, PackingCollator,
  SeqInfo, UnsupportedError, load_samples, multimodal_position_ids, neighborhood_attention,
  observe, patch, patch_trainer, run_attention, select_attention_backend, sequence_logprobs,
  token_logprobs, unpatch]
members:
  AttentionConfig: [backend, causal, chunk_size, dropout, scale, sliding_window, softcap]
  AttentionContext: [attention_mask, indices, seq_info, sinks]
  DPMetadata: [all_decode_or_idle, all_extend, all_gather, local_count, local_offset,
    max_count, reduce_scatter, sized, splits]
  ForwardContext: [block_tables, dp_metadata, gather_ids, mode, num_decode_tokens,
    num_decodes, num_prefills, num_real_tokens, num_samples, query_lengths, seq_lengths]
  ForwardMode: [EXTEND, DECODE, MIXED, IDLE]
  GridInfo: [from_shapes]
  PackedLoader: []
  PackedTrainer: []
  PackedTrainingArguments: [context_parallel, group_column, keep_columns, max_length,
    max_tokens, overlong, share_prefixes, tokens_per_step]
  PackingCollator: [keep_columns, pad_to_multiple_of, pad_token_id, share_prefixes]
  SeqInfo: [cu_seqlens_k, cu_seqlens_q, from_attention_mask, from_cu_seqlens, from_lengths,
    from_position_ids, kv_lengths, lengths, max_seqlen_k, max_seqlen_q, pin_memory,
    to]
  UnsupportedError: []
signatures:
  AttentionConfig:
    backend: [KEYWORD_ONLY, '''auto''']
    causal: [KEYWORD_ONLY, 'True']
    sliding_window: [KEYWORD_ONLY, None]
    chunk_size: [KEYWORD_ONLY, None]
    scale: [KEYWORD_ONLY, None]
    softcap: [KEYWORD_ONLY, None]
    dropout: [KEYWORD_ONLY, '0.0']
  AttentionContext:
    seq_info: [KEYWORD_ONLY, None]
    attention_mask: [KEYWORD_ONLY, None]
    sinks: [KEYWORD_ONLY, None]
    indices: [KEYWORD_ONLY, None]
  GridInfo:
    grids: [POSITIONAL_OR_KEYWORD, null]
  PackedLoader:
    dataset: [POSITIONAL_OR_KEYWORD, null]
    model: [POSITIONAL_OR_KEYWORD, null]
    accelerator: [POSITIONAL_OR_KEYWORD, null]
    packing: [VAR_KEYWORD, null]
  PackedTrainer:
    model: [POSITIONAL_OR_KEYWORD, None]
    args: [POSITIONAL_OR_KEYWORD, None]
    others: [VAR_POSITIONAL, null]
    token_loss: [KEYWORD_ONLY, None]
    named: [VAR_KEYWORD, null]
  PackedTrainingArguments:
    tokens_per_step: [POSITIONAL_OR_KEYWORD, None]
    max_tokens: [POSITIONAL_OR_KEYWORD, None]
    max_length: [POSITIONAL_OR_KEYWORD, None]
    overlong: [POSITIONAL_OR_KEYWORD, '''error''']
    share_prefixes: [POSITIONAL_OR_KEYWORD, 'False']
    context_parallel: [POSITIONAL_OR_KEYWORD, 'False']
    group_column: [POSITIONAL_OR_KEYWORD, None]
    keep_columns: [POSITIONAL_OR_KEYWORD, None]
  PackingCollator:
    pad_to_multiple_of: [KEYWORD_ONLY, None]
    pad_token_id: [KEYWORD_ONLY, '0']
    share_prefixes: [KEYWORD_ONLY, 'False']
    keep_columns: [KEYWORD_ONLY, ()]
  SeqInfo:
    lengths: [POSITIONAL_OR_KEYWORD, null]
    kv_lengths: [POSITIONAL_OR_KEYWORD, null]
  load_samples:
    source: [POSITIONAL_OR_KEYWORD, null]
    tokenizer: [POSITIONAL_OR_KEYWORD, null]
    split: [KEYWORD_ONLY, None]
    columns: [KEYWORD_ONLY, None]
    train_on: [KEYWORD_ONLY, '''assistant''']
    skip_bad_rows: [KEYWORD_ONLY, 'False']
    keep_columns: [KEYWORD_ONLY, ()]
    streaming: [KEYWORD_ONLY, 'False']
    chat_template_kwargs: [KEYWORD_ONLY, None]
  multimodal_position_ids:
    model: [POSITIONAL_OR_KEYWORD, null]
    sample: [POSITIONAL_OR_KEYWORD, null]
  neighborhood_attention:
    q: [POSITIONAL_OR_KEYWORD, null]
    k: [POSITIONAL_OR_KEYWORD, null]
    v: [POSITIONAL_OR_KEYWORD, null]
    grid_info: [POSITIONAL_OR_KEYWORD, null]
    scale: [POSITIONAL_OR_KEYWORD, None]
  observe:
    model: [POSITIONAL_OR_KEYWORD, null]
  patch:
    model: [POSITIONAL_OR_KEYWORD, null]
    unpad: [KEYWORD_ONLY, 'True']
    fused_loss: [KEYWORD_ONLY, 'True']
    share_prefixes: [KEYWORD_ONLY, 'False']
  patch_trainer:
    trainer: [POSITIONAL_OR_KEYWORD, null]
  run_attention:
    q: [POSITIONAL_OR_KEYWORD, null]
    k: [POSITIONAL_OR_KEYWORD, null]
    v: [POSITIONAL_OR_KEYWORD, null]
    config: [KEYWORD_ONLY, None]
    context: [KEYWORD_ONLY, None]
  select_attention_backend:
    q: [POSITIONAL_OR_KEYWORD, null]
    k: [POSITIONAL_OR_KEYWORD, null]
    v: [POSITIONAL_OR_KEYWORD, null]
    config: [KEYWORD_ONLY, None]
    context: [KEYWORD_ONLY, None]
  sequence_logprobs:
    model: [POSITIONAL_OR_KEYWORD, null]
    batch: [POSITIONAL_OR_KEYWORD, null]
  token_logprobs:
    model: [POSITIONAL_OR_KEYWORD, null]
    batch: [POSITIONAL_OR_KEYWORD, null]
  unpatch:
    model: [POSITIONAL_OR_KEYWORD, null]
  DPMetadata.all_gather:
    self: [POSITIONAL_OR_KEYWORD, null]
    rows: [POSITIONAL_OR_KEYWORD, null]
  DPMetadata.reduce_scatter:
    self: [POSITIONAL_OR_KEYWORD, null]
    rows: [POSITIONAL_OR_KEYWORD, null]
  DPMetadata.sized:
    self: [POSITIONAL_OR_KEYWORD, null]
    counts: [POSITIONAL_OR_KEYWORD, null]
  DPMetadata.splits:
    self: [POSITIONAL_OR_KEYWORD, null]
    tp_size: [POSITIONAL_OR_KEYWORD, '1']
  GridInfo.from_shapes:
    shapes: [POSITIONAL_OR_KEYWORD, null]
    window: [POSITIONAL_OR_KEYWORD, None]
    stride: [POSITIONAL_OR_KEYWORD, None]
    dilation: [POSITIONAL_OR_KEYWORD, None]
    causal: [POSITIONAL_OR_KEYWORD, 'False']
  SeqInfo.from_attention_mask:
    attention_mask: [POSITIONAL_OR_KEYWORD, null]
  SeqInfo.from_cu_seqlens:
    cu_seqlens_q: [POSITIONAL_OR_KEYWORD, null]
    cu_seqlens_k: [POSITIONAL_OR_KEYWORD, None]
  SeqInfo.from_lengths:
    lengths: [POSITIONAL_OR_KEYWORD, null]
    kv_lengths: [POSITIONAL_OR_KEYWORD, None]
  SeqInfo.from_position_ids:
    position_ids: [POSITIONAL_OR_KEYWORD, null]
  SeqInfo.pin_memory:
    self: [POSITIONAL_OR_KEYWORD, null]
  SeqInfo.to:
    self: [POSITIONAL_OR_KEYWORD, null]
    device: [POSITIONAL_OR_KEYWORD, null]
flags:
  train:
    --data: null
    --data_weights: null
    --data-weights: null
    --eval_data: null
    --eval-data: null
    --split: null
    --columns: null
    --chat_template_kwargs: null
    --chat-template-kwargs: null
    --train_on: [all, assistant, each_turn, last]
    --train-on: [all, assistant, each_turn, last]
    --skip_bad_rows: null
    --skip-bad-rows: null
    --streaming: null
    --holdout: null
    --max_samples: null
    --max-samples: null
    --model: null
    --adapter: null
    --chat_template: null
    --chat-template: null
    --add_tokens: null
    --add-tokens: null
    --objective: [dpo, sft]
    --dpo_beta: null
    --dpo-beta: null
    --dpo_loss: [ipo, sigmoid]
    --dpo-loss: [ipo, sigmoid]
    --dpo_label_smoothing: null
    --dpo-label-smoothing: null
    --dpo_sft_weight: null
    --dpo-sft-weight: null
    --lora_rank: null
    --lora-rank: null
    --lora_alpha: null
    --lora-alpha: null
    --lora_dropout: null
    --lora-dropout: null
    --lora_target_modules: null
    --lora-target-modules: null
    --lora_modules_to_save: null
    --lora-modules-to-save: null
    --lora_config: null
    --lora-config: null
    --load_in_4bit: null
    --load-in-4bit: null
    --merge: null
    --shard: null
    --tp_size: null
    --tp-size: null
    --overwrite: null
    --tokens_per_step: null
    --tokens-per-step: null
    --max_tokens: null
    --max-tokens: null
    --max_length: null
    --max-length: null
    --overlong: [drop, error, split, truncate]
    --share_prefixes: null
    --share-prefixes: null
    --context_parallel: null
    --context-parallel: null
    --group_column: null
    --group-column: null
    --keep_columns: null
    --keep-columns: null
    -h: null
    --help: null
    --help_all: null
    --help-all: null
  inspect:
    --data: null
    --data_weights: null
    --data-weights: null
    --eval_data: null
    --eval-data: null
    --split: null
    --columns: null
    --chat_template_kwargs: null
    --chat-template-kwargs: null
    --train_on: [all, assistant, each_turn, last]
    --train-on: [all, assistant, each_turn, last]
    --skip_bad_rows: null
    --skip-bad-rows: null
    --streaming: null
    --holdout: null
    --max_samples: null
    --max-samples: null
    --model: null
    --adapter: null
    --chat_template: null
    --chat-template: null
    --add_tokens: null
    --add-tokens: null
    --objective: [dpo, sft]
    --dpo_beta: null
    --dpo-beta: null
    --dpo_loss: [ipo, sigmoid]
    --dpo-loss: [ipo, sigmoid]
    --dpo_label_smoothing: null
    --dpo-label-smoothing: null
    --dpo_sft_weight: null
    --dpo-sft-weight: null
    --lora_rank: null
    --lora-rank: null
    --lora_alpha: null
    --lora-alpha: null
    --lora_dropout: null
    --lora-dropout: null
    --lora_target_modules: null
    --lora-target-modules: null
    --lora_modules_to_save: null
    --lora-modules-to-save: null
    --lora_config: null
    --lora-config: null
    --load_in_4bit: null
    --load-in-4bit: null
    --merge: null
    --shard: null
    --tp_size: null
    --tp-size: null
    --overwrite: null
    --tokens_per_step: null
    --tokens-per-step: null
    --max_tokens: null
    --max-tokens: null
    --max_length: null
    --max-length: null
    --overlong: [drop, error, split, truncate]
    --share_prefixes: null
    --share-prefixes: null
    --context_parallel: null
    --context-parallel: null
    --group_column: null
    --group-column: null
    --keep_columns: null
    --keep-columns: null
    -h: null
    --help: null
    --help_all: null
    --help-all: null
    --ranks: null
    --show: null
    --json: null
  eval:
    --data: null
    --split: null
    --columns: null
    --chat_template_kwargs: null
    --chat-template-kwargs: null
    --train_on: [all, assistant, each_turn, last]
    --train-on: [all, assistant, each_turn, last]
    --skip_bad_rows: null
    --skip-bad-rows: null
    --holdout: null
    --max_samples: null
    --max-samples: null
    --model: null
    --adapter: null
    --chat_template: null
    --chat-template: null
    --load_in_4bit: null
    --load-in-4bit: null
    --bf16: null
    --fp16: null
    --seed: null
    --data_seed: null
    --data-seed: null
    --use_cpu: null
    --use-cpu: null
    --max_tokens: null
    --max-tokens: null
    --max_length: null
    --max-length: null
    --overlong: [drop, error, split, truncate]
    --share_prefixes: null
    --share-prefixes: null
    --group_column: null
    --group-column: null
    -h: null
    --help: null
    --help_all: null
    --help-all: null
    --json: null
  generate: {--chat_template_kwargs: null, --chat-template-kwargs: null, --model: null,
    --adapter: null, --chat_template: null, --chat-template: null, --load_in_4bit: null,
    --load-in-4bit: null, --bf16: null, --fp16: null, --seed: null, --use_cpu: null,
    --use-cpu: null, -h: null, --help: null, --help_all: null, --help-all: null, --prompt: null,
    --system: null, --max_new_tokens: null, --temperature: null}
  merge: {--model: null, --adapter: null, --output_dir: null, --output-dir: null,
    -h: null, --help: null, --help_all: null, --help-all: null}
  check: {-h: null, --help: null, model: null, --tiny: null, --attn: null, --device: null}
  doctor: {-h: null, --help: null, --json: null}
  bench:
    -h: null
    --help: null
    names: null
    --model: null
    --data: null
    --group_column: null
    --device: [cpu, cuda]
    --samples: null
    --batch_size: null
    --max_length: null
    --max_tokens: null
    --rounds: null
    --scale: null
    --no_memory: null
    --json: null
    --plot: null
recipes:
  dpo: [objective, dpo_beta, lora_rank, tokens_per_step, share_prefixes, learning_rate,
    lr_scheduler_type, warmup_steps]
  fsdp: [lora_rank, shard, tokens_per_step, share_prefixes, learning_rate, lr_scheduler_type,
    warmup_steps, num_train_epochs, save_total_limit, accelerator_config]
  full: [lora_rank, tokens_per_step, share_prefixes, learning_rate, lr_scheduler_type,
    warmup_steps, num_train_epochs, save_total_limit]
  long: [lora_rank, gradient_checkpointing, context_parallel, tokens_per_step, learning_rate,
    lr_scheduler_type, warmup_steps, num_train_epochs]
  lora: [lora_rank, tokens_per_step, share_prefixes, learning_rate, lr_scheduler_type,
    warmup_steps, num_train_epochs]
  pretrain: [lora_rank, train_on, overlong, tokens_per_step, share_prefixes, learning_rate,
    weight_decay, adam_beta2, lr_scheduler_type, warmup_steps, save_total_limit]
  qlora: [load_in_4bit, lora_rank, tokens_per_step, share_prefixes, learning_rate,
    lr_scheduler_type, warmup_steps, num_train_epochs]
  quickstart: [model, data, output_dir, max_samples, holdout, tokens_per_step, share_prefixes,
    learning_rate, logging_steps]
  reasoning: [train_on, lora_rank, tokens_per_step, share_prefixes, learning_rate,
    lr_scheduler_type, warmup_steps, num_train_epochs]
