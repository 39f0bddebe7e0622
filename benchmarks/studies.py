"""Measure the test MRR of the paper's STGCAN variants and of the ablation of each score term.

Protocol: the Tokyo subset under `user_ratio`, which has four times the queries of `leave_one_out`, with one seed and
one thread. Finished runs are reused.

    python benchmarks/studies.py --sources DIR
"""

from common import convert_to_records, create_parser, get_dataset_options, save_result

import recbole_stgcan

if __name__ == "__main__":
    arguments = create_parser(__doc__).parse_args()
    options = get_dataset_options(arguments, "tky") | {"output": arguments.work / "study-tky"}
    comparison = recbole_stgcan.study(protocol="user_ratio", seeds=1, threads=1, **options)
    save_result("studies", "tky", convert_to_records(comparison.metrics))
