# Foursquare check-ins in New York. Yang, Zhang, Zheng and Yu, IEEE Trans. on Systems, Man, and Cybernetics: Systems, 2015.
download:
  urls:
    - https://www-public.imtbs-tsp.eu/~zhang_da/pub/dataset_tsmc2014.zip
    - https://huggingface.co/datasets/Davidham3/FourSquare_NYC_TKY/resolve/96cd1044291c207b5056b6e01012df6a96b7b5fd/dataset_tsmc2014.zip
  file: dataset_tsmc2014.zip
  bytes: 25546284
  sha256: cbe3fdab373d24b09b5fc53509c8958c77ff72b6c1a68589ce337d4f9a80235b
  member: dataset_TSMC2014_NYC.txt
  encoding: latin-1
