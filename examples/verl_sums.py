"""Writes sums.parquet in the layout of verl's data files."""

import pyarrow
import pyarrow.parquet

rows = [
    {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": f"What is {n} + 17?"}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": str(n + 17)},
        "extra_info": {"index": n},
    }
    for n in range(100)
]
pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "sums.parquet")
