MAX_ITEM_LIST_LENGTH: 100000  # the whole history
use_clock: null               # weight visits by their time of day; null follows target_time
