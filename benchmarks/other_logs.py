"""Measure the test MRR of STGCAN and the count baselines on five logs held out from its design and tuning.

Protocol: each log of `LOG_NAMES` in DIR/cities/, under `future` and `leave_one_out`, with default settings and one
thread.

    python benchmarks/other_logs.py --sources DIR
"""

from common import create_parser, save_result

import recbole_stgcan

LOG_NAMES = (
    "foursquare_americas",
    "foursquare_calgary",
    "foursquare_charlotte",
    "gowalla_california",
    "gowalla_houston",
)

if __name__ == "__main__":
    arguments = create_parser(__doc__).parse_args()
    for name in LOG_NAMES:
        for protocol in ("future", "leave_one_out"):
            comparison = recbole_stgcan.compare(
                "STGCAN,UserFrequency",
                name,
                source=arguments.sources / "cities" / f"{name}.csv.gz",
                protocol=protocol,
                threads=1,
                data_path=str(arguments.work / "dataset"),
                output=arguments.work / f"{name}-{protocol}",
            )
            save_result("other_logs", f"{name}/{protocol}", comparison.metrics.set_index("label")["mrr"].to_dict())
