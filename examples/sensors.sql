-- Readings that are out of the ordinary, and sensors that stop reporting.
CREATE STREAM readings (WATERMARK FOR ts AS ts) WITH (path = 'examples/data/readings.csv');

-- More than five standard deviations from the mean of the sensor's earlier readings.
SELECT sensor, ts, celsius, round(s.running_avg, 1) AS usual
FROM readings CALL running_stats(celsius, exclude_current => true) OVER (PARTITION BY sensor ORDER BY ts) AS s
WHERE s.running_count >= 10 AND abs(celsius - s.running_avg) > 5 * s.running_stddev
EMIT FINAL;

-- The last reading before ten minutes of silence, as soon as those have passed. A replay ends in silence for all.
SELECT sensor, ts AS last_heard
FROM readings CALL debounce(10 MINUTES) OVER (PARTITION BY sensor ORDER BY ts)
ORDER BY last_heard, sensor
EMIT FINAL;
