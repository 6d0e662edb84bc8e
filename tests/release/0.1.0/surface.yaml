names: [AttentionConfig, AttentionContext, DPMetadata, ForwardContext, ForwardMode,
  GridInfo, PackedLoader, PackedTrainer, PackedTrainingArguments, PackingCollator,
  SeqInfo, load_samples, multimodal_position_ids, neighborhood_attention, observe,
  patch, run_attention, select_attention_backend, sequence_logprobs, unpatch]
members:
  AttentionConfig: [backend, causal, chunk_size, dropout, scale, sliding_window, softcap]
  AttentionContext: [attention_mask, seq_info, sinks]
  DPMetadata: [all_decode_or_idle, all_extend, all_gather, local_count, local_offset,
    max_count, reduce_scatter, sized, splits]
  ForwardContext: [mode, num_decode_tokens, num_decodes, num_prefills, num_real_tokens,
    num_samples, query_lengths, seq_lengths]
  ForwardMode: [EXTEND, DECODE, MIXED, IDLE]
  GridInfo: [from_shapes]
  PackedLoader: [load_state_dict, state_dict]
  PackedTrainer: [args, evaluation_loop, floating_point_ops, get_batch_samples, get_eval_dataloader,
    get_test_dataloader, get_train_dataloader, log, model, num_examples, save_model,
    train, training_step]
  PackedTrainingArguments: [group_column, max_length, max_tokens, overlong, share_prefixes,
    tokens_per_step]
  PackingCollator: [pad_to_multiple_of, pad_token_id, share_prefixes]
  SeqInfo: [cu_seqlens_k, cu_seqlens_q, from_attention_mask, from_cu_seqlens, from_lengths,
    from_position_ids, kv_lengths, lengths, max_seqlen_k, max_seqlen_q, pin_memory,
    to]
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
    _layout: [KEYWORD_ONLY, None]
  DPMetadata:
    work: [POSITIONAL_OR_KEYWORD, null]
    rank: [POSITIONAL_OR_KEYWORD, '0']
    group: [POSITIONAL_OR_KEYWORD, None]
  ForwardContext:
    count: [POSITIONAL_OR_KEYWORD, null]
    block_tables: [POSITIONAL_OR_KEYWORD, None]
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
    named: [VAR_KEYWORD, null]
  PackedTrainingArguments:
    tokens_per_step: [POSITIONAL_OR_KEYWORD, None]
    max_tokens: [POSITIONAL_OR_KEYWORD, None]
    max_length: [POSITIONAL_OR_KEYWORD, None]
    overlong: [POSITIONAL_OR_KEYWORD, '''error''']
    share_prefixes: [POSITIONAL_OR_KEYWORD, 'False']
    group_column: [POSITIONAL_OR_KEYWORD, None]
  PackingCollator:
    pad_to_multiple_of: [KEYWORD_ONLY, None]
    pad_token_id: [KEYWORD_ONLY, '0']
    share_prefixes: [KEYWORD_ONLY, 'False']
  SeqInfo:
    lengths: [POSITIONAL_OR_KEYWORD, null]
    kv_lengths: [POSITIONAL_OR_KEYWORD, null]
    filler: [POSITIONAL_OR_KEYWORD, '0']
    given: [POSITIONAL_OR_KEYWORD, None]
  load_samples:
    source: [POSITIONAL_OR_KEYWORD, null]
    tokenizer: [POSITIONAL_OR_KEYWORD, null]
    split: [KEYWORD_ONLY, None]
    columns: [KEYWORD_ONLY, None]
    train_on: [KEYWORD_ONLY, '''assistant''']
    skip_bad_rows: [KEYWORD_ONLY, 'False']
    keep_columns: [KEYWORD_ONLY, ()]
    streaming: [KEYWORD_ONLY, 'False']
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
  PackedLoader.load_state_dict:
    self: [POSITIONAL_OR_KEYWORD, null]
    state: [POSITIONAL_OR_KEYWORD, null]
  PackedLoader.state_dict:
    self: [POSITIONAL_OR_KEYWORD, null]
  PackedTrainer.evaluation_loop:
    self: [POSITIONAL_OR_KEYWORD, null]
    dataloader: [POSITIONAL_OR_KEYWORD, null]
    description: [POSITIONAL_OR_KEYWORD, null]
    prediction_loss_only: [POSITIONAL_OR_KEYWORD, None]
    ignore_keys: [POSITIONAL_OR_KEYWORD, None]
    metric_key_prefix: [POSITIONAL_OR_KEYWORD, '''eval''']
  PackedTrainer.floating_point_ops:
    self: [POSITIONAL_OR_KEYWORD, null]
    inputs: [POSITIONAL_OR_KEYWORD, null]
  PackedTrainer.get_batch_samples:
    self: [POSITIONAL_OR_KEYWORD, null]
    _: [VAR_POSITIONAL, null]
    __: [VAR_KEYWORD, null]
  PackedTrainer.get_eval_dataloader:
    self: [POSITIONAL_OR_KEYWORD, null]
    eval_dataset: [POSITIONAL_OR_KEYWORD, None]
  PackedTrainer.get_test_dataloader:
    self: [POSITIONAL_OR_KEYWORD, null]
    test_dataset: [POSITIONAL_OR_KEYWORD, null]
  PackedTrainer.get_train_dataloader:
    self: [POSITIONAL_OR_KEYWORD, null]
  PackedTrainer.log:
    self: [POSITIONAL_OR_KEYWORD, null]
    logs: [POSITIONAL_OR_KEYWORD, null]
    start_time: [POSITIONAL_OR_KEYWORD, None]
  PackedTrainer.num_examples:
    self: [POSITIONAL_OR_KEYWORD, null]
    dataloader: [POSITIONAL_OR_KEYWORD, null]
  PackedTrainer.save_model:
    self: [POSITIONAL_OR_KEYWORD, null]
    output_dir: [POSITIONAL_OR_KEYWORD, None]
    _internal_call: [POSITIONAL_OR_KEYWORD, 'False']
  PackedTrainer.train:
    self: [POSITIONAL_OR_KEYWORD, null]
    resume_from_checkpoint: [POSITIONAL_OR_KEYWORD, None]
    others: [VAR_POSITIONAL, null]
    named: [VAR_KEYWORD, null]
  PackedTrainer.training_step:
    self: [POSITIONAL_OR_KEYWORD, null]
    model: [POSITIONAL_OR_KEYWORD, null]
    inputs: [POSITIONAL_OR_KEYWORD, null]
    num_items_in_batch: [POSITIONAL_OR_KEYWORD, None]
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
    non_blocking: [POSITIONAL_OR_KEYWORD, 'False']
flags:
  train:
    -h: null
    --help: null
    --model: null
    --data: null
    --split: null
    --columns: null
    --chat_template: null
    --chat-template: null
    --train_on: [all, assistant, last]
    --train-on: [all, assistant, last]
    --skip_bad_rows: null
    --skip-bad-rows: null
    --streaming: null
    --holdout: null
    --max_samples: null
    --max-samples: null
    --objective: [dpo, sft]
    --dpo_beta: null
    --dpo-beta: null
    --lora_rank: null
    --lora-rank: null
    --lora_alpha: null
    --lora-alpha: null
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
    --group_column: null
    --group-column: null
  inspect:
    -h: null
    --help: null
    --model: null
    --data: null
    --split: null
    --columns: null
    --chat_template: null
    --chat-template: null
    --train_on: [all, assistant, last]
    --train-on: [all, assistant, last]
    --skip_bad_rows: null
    --skip-bad-rows: null
    --streaming: null
    --holdout: null
    --max_samples: null
    --max-samples: null
    --objective: [dpo, sft]
    --dpo_beta: null
    --dpo-beta: null
    --lora_rank: null
    --lora-rank: null
    --lora_alpha: null
    --lora-alpha: null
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
    --group_column: null
    --group-column: null
    --ranks: null
    --show: null
    --json: null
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
  lora: [lora_rank, tokens_per_step, share_prefixes, learning_rate, lr_scheduler_type,
    warmup_steps, num_train_epochs]
  pretrain: [lora_rank, train_on, overlong, tokens_per_step, share_prefixes, learning_rate,
    weight_decay, adam_beta2, lr_scheduler_type, warmup_steps, save_total_limit]
  qlora: [load_in_4bit, lora_rank, tokens_per_step, share_prefixes, learning_rate,
    lr_scheduler_type, warmup_steps, num_train_epochs]
  quickstart: [model, data, output_dir, max_samples, holdout, tokens_per_step, share_prefixes,
    learning_rate, logging_steps]
