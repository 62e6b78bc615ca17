"""The queries of `flights.py` for Polars."""

from datetime import timedelta

import polars as pl

DEPARTED, DELAY = pl.col("departed"), pl.col("dep_delay")
FLOWN = DEPARTED.is_not_null()


def tumbling(flights: pl.LazyFrame, weather: pl.LazyFrame) -> pl.LazyFrame:
    hours = flights.filter(FLOWN).group_by("origin", window_start=DEPARTED.dt.truncate("1h"))
    return hours.agg(flights=pl.len(), mean_delay=DELAY.mean())


def hopping(flights: pl.LazyFrame, weather: pl.LazyFrame) -> pl.LazyFrame:
    quarters = flights.filter(FLOWN).group_by("origin", pane=DEPARTED.dt.truncate("15m"))
    panes = quarters.agg(flights=pl.len(), delay=DELAY.cast(pl.Int64).sum(), known=DELAY.count())
    hops = panes.join(pl.LazyFrame({"back": [timedelta(minutes=15 * hop) for hop in range(4)]}), how="cross")
    hours = hops.group_by("origin", window_start=pl.col("pane") - pl.col("back"))
    return hours.agg(pl.col("flights").sum(), mean_delay=pl.col("delay").sum() / pl.col("known").sum())


def session(flights: pl.LazyFrame, weather: pl.LazyFrame) -> pl.LazyFrame:
    gap, tail = timedelta(hours=12), pl.col("tailnum")
    starts = (DEPARTED.diff() > gap).fill_null(True) | tail.ne_missing(tail.shift())
    ordered = flights.filter(FLOWN).select(tail.cast(pl.Categorical), "departed", "distance")
    ordered = ordered.sort(tail.to_physical(), "departed")
    sessions = ordered.group_by(number=starts.cum_sum()).agg(
        tail.first(),
        window_start=DEPARTED.first(),
        window_end=DEPARTED.last() + gap,
        legs=pl.len(),
        miles=pl.col("distance").sum(),
    )
    return sessions.drop("number")


def within(flights: pl.LazyFrame, weather: pl.LazyFrame) -> pl.LazyFrame:
    observed, reach = pl.col("observed"), timedelta(minutes=30)
    hours = pl.concat([weather.with_columns(hour=(observed + shift).dt.truncate("1h")) for shift in (-reach, reach)])
    pairs = flights.with_columns(hour=DEPARTED.dt.truncate("1h")).join(hours, on=["origin", "hour"])
    return pairs.filter(observed.is_between(DEPARTED - reach, DEPARTED + reach)).select("id", "observed", "visib")


def running_stats(flights: pl.LazyFrame, weather: pl.LazyFrame) -> pl.LazyFrame:
    def running(values: pl.Expr) -> pl.Expr:
        return values.forward_fill().over("tailnum")

    delay, total, count = pl.col("arr_delay").cast(pl.Int64), pl.col("running_sum"), pl.col("running_count")
    ordered = flights.filter(FLOWN).select("id", "tailnum", "departed", "arr_delay").sort("departed", "id")
    sums = ordered.select(
        "id",
        running_sum=running(delay.cum_sum()),
        running_min=running(delay.cum_min()),
        running_max=running(delay.cum_max()),
        running_count=running(delay.cum_count()),
        squares=running((delay * delay).cum_sum()),
    )
    variance = (pl.col("squares") * count - total * total) / (count.cast(pl.Int64) * (count.cast(pl.Int64) - 1))
    stddev = pl.when(count > 1).then(variance.sqrt())
    return sums.with_columns(running_avg=total / count, running_stddev=stddev).drop("squares")
