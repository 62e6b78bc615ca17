-- How far visits get. A visit is one user's clicks with no pause longer than half an hour.
CREATE STREAM clicks (WATERMARK FOR ts AS ts - INTERVAL '1 minute') WITH (path = 'examples/data/clicks.json');

WITH visits AS (
  SELECT min(ts) FILTER (WHERE page = 'product') AS viewed,
         min(ts) FILTER (WHERE page = 'cart') AS added,
         max(ts) FILTER (WHERE page = 'checkout') AS paid
  FROM clicks WINDOW SESSION (30 MINUTES)
  GROUP BY user_id
)
SELECT count(*) AS visits, count(viewed) AS viewed,
       count(*) FILTER (WHERE added > viewed) AS added,
       count(*) FILTER (WHERE added > viewed AND paid > added) AS paid
FROM visits;
