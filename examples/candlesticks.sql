-- Candlesticks for each minute, rolled up into hours by a second window.
CREATE STREAM trades (WATERMARK FOR ts AS ts - INTERVAL '5 seconds') WITH (path = 'examples/data/trades.csv');

CREATE VIEW minutes AS
SELECT symbol, window_start AS minute,
       first_value(price ORDER BY ts) AS open, max(price) AS high, min(price) AS low,
       last_value(price ORDER BY ts) AS close, sum(shares) AS volume
FROM trades WINDOW TUMBLING (SIZE 1 MINUTE)
GROUP BY symbol;

SELECT symbol, window_start AS hour,
       first_value(open ORDER BY minute) AS open, max(high) AS high, min(low) AS low,
       last_value(close ORDER BY minute) AS close, sum(volume) AS volume
FROM minutes WINDOW TUMBLING (SIZE 1 HOUR)
GROUP BY symbol
ORDER BY hour, symbol
EMIT FINAL;
