-- The ten worst hours at New York's airports in January and February 2013, and the weather in them.
CREATE STREAM flights (WATERMARK FOR departed AS departed - INTERVAL '1 day')
  WITH (path = 'examples/data/flights.parquet');
CREATE STREAM weather (WATERMARK FOR observed AS observed)
  WITH (path = 'examples/data/weather.parquet');

SELECT f.origin, window_start AS hour, count(*) AS flights,
       round(avg(f.dep_delay)) AS mean_delay, min(w.visib) AS visibility
FROM flights f JOIN weather w WITHIN (59 MINUTES, 0 MINUTES) ON f.origin = w.origin
WINDOW TUMBLING (SIZE 1 HOUR)
WHERE f.departed IS NOT NULL
GROUP BY f.origin
HAVING count(*) >= 10
ORDER BY mean_delay DESC, hour
LIMIT 10;
