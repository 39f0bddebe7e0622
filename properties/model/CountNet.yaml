# Training fine-tunes the pretrained weights in CountNet.safetensors. --epochs=0 leaves them unchanged.
MAX_ITEM_LIST_LENGTH: 1
counted_history: 500        # number of past check-ins from which the features are computed
share_without_time: 0.15    # fraction of training queries without a target time, so that such requests stay supported
within_days: null           # if set, the discovery weights are tuned too, and tested on the last this many days
epochs: 4
stopping_step: 1
max_valid_queries: 20000
train_batch_size: 256
max_steps_per_epoch: null
learning_rate: 0.002
weight_decay: 0.05
weight_averaging: 1.0
clip_grad_norm: {max_norm: 1}
