# Defaults for every model. A model's own file overrides them.
data_path: dataset/         # directory of the prepared datasets
protocol: null              # future, leave_one_out, user_ratio or trajectory; null selects by dataset kind
fold: 0                     # number of final check-ins to drop per user before leave_one_out
split_ratios: null          # train, valid and test fractions for future, user_ratio and trajectory; null is 0.8,0.1,0.1
split_dates: null           # for future, instead of split_ratios: the dates on which validation and test begin
trajectory_gap_hours: null  # for trajectory: a longer gap starts a new trajectory; null is 24
min_trajectory_length: null # for trajectory: shorter trajectories are dropped; null is 3
target_time: true           # whether a query includes the time of the next visit
MAX_ITEM_LIST_LENGTH: 100   # maximum number of past check-ins in a query

# Which venues are eligible for a user who has not visited them, in serving and under the future protocol.
min_visitors: 3             # minimum number of other users who have visited a venue
private_categories: []      # categories that are private in addition to those of privacy.yaml
builtin_privacy_rules: true # the categories of privacy.yaml, and home detection from visit patterns

seed: 2020                  # random seed
epochs: 30                  # maximum number of training epochs
stopping_step: 2            # validations without improvement that are allowed before early stopping
eval_step: 1                # epochs between validations
refit: false                # after testing, retrain on all rows for serving
train_batch_size: 1600      # number of targets per batch
max_steps_per_epoch: 300    # maximum optimizer steps per epoch, met by gradient accumulation; null for no limit
learner: adamw              # optimizer: adamw, adam, sgd, adagrad or rmsprop
learning_rate: 0.005        # learning rate of the optimizer
weight_decay: 0.1           # weight decay coefficient
max_decay_per_epoch: null   # upper bound on learning_rate × weight_decay × steps; adamw lowers weight_decay to meet it
weight_averaging: 1.0       # averaging window of the saved weights, in epochs; 0 disables averaging
clip_grad_norm: null        # gradient clipping, such as {max_norm: 5}; null disables it
user_dropout: 0.05          # fraction of training sequences whose user is replaced by the unknown user
venue_dropout: 0.7          # a venue with n visits is trained as unknown with this probability to the power n

metrics: [recall, ndcg]     # any of recall, ndcg, mrr, hit, precision and map, at each topk; full mrr is always reported
topk: [1, 5, 10]            # rank cutoffs of the metrics
valid_metric: mrr           # metric for early stopping and model selection
max_valid_queries: 5000     # maximum number of evenly sampled validation queries for early stopping
eval_batch_size: 128        # maximum number of queries per evaluation batch
metric_decimal_place: 4     # decimal places of the reported metrics

threads: null               # number of CPU threads; null for all cores. It affects floating-point rounding
use_gpu: true               # use a GPU if one is available
gpu_id: 0                   # index of the GPU
reproducibility: true       # use deterministic algorithms
show_progress: true         # show progress bars on a terminal
