-- Two signs of a stolen card.
CREATE STREAM payments (WATERMARK FOR ts AS ts - INTERVAL '30 seconds') WITH (path = 'examples/data/payments.csv');

-- A burst: five payments or more, each within half a minute of the one before.
SELECT card, window_start AS began, count(*) AS payments, round(sum(amount), 2) AS total
FROM payments WINDOW SESSION (30 SECONDS)
GROUP BY card
HAVING count(*) >= 5
EMIT FINAL;

-- Two uses within ten minutes, more than 100 km apart. A degree of latitude is 111 km.
SELECT a.card, a.ts, a.city, b.city AS then_in, b.amount
FROM payments a JOIN payments b WITHIN (0 MINUTES, 10 MINUTES) ON a.card = b.card
WHERE 111 * sqrt(power(b.lat - a.lat, 2) + power((b.lon - a.lon) * cos(radians(a.lat)), 2)) > 100
EMIT FINAL;
