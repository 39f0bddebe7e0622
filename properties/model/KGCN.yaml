MAX_ITEM_LIST_LENGTH: 1
train_batch_size: 2048
max_steps_per_epoch: 300
learner: adamw
epochs: 60
stopping_step: 6  # it lingers at plain popularity before it learns the users
loss_type: CE  # a sampled softmax; or BCE, its own
softmax_draws: 256
learning_rate: 0.01
weight_decay: 0.0333
user_dropout: 0.05
embedding_size: 64
