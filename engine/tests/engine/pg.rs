//! The PostgreSQL protocol with tokio-postgres, which asks for the types of a statement and then sends only binary.

use chrono::{DateTime, NaiveDateTime};
use futures::TryStreamExt;
use tailrace::{Options, Server, ServerConfig};
use tokio_postgres::NoTls;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

#[tokio::test]
async fn tokio_postgres_writes_reads_follows_and_cancels() -> Result<(), Box<dyn std::error::Error>> {
    let server = Server::open(Options::new(), ServerConfig::new().pg("127.0.0.1:0")).await?;
    let running = tokio::spawn(server.run());
    let url = format!("{}?user=tester", server.pg_url().unwrap());
    let connect = async || {
        let (client, connection) = tokio_postgres::connect(&url, NoTls).await.unwrap();
        tokio::spawn(connection);
        client
    };
    let (mut client, follower) = (connect().await, connect().await);

    client.batch_execute("CREATE TABLE t (id INT PRIMARY KEY, name TEXT, at TIMESTAMP, scores DOUBLE[])").await?;
    let insert = client.prepare("INSERT INTO t VALUES ($1, $2, $3, $4)").await?;
    assert_eq!(insert.params(), [Type::INT4, Type::TEXT, Type::TIMESTAMP, Type::FLOAT8_ARRAY]);
    let at = DateTime::from_timestamp_micros(-1).unwrap().naive_utc();
    let transaction = client.transaction().await?;
    for id in 1..=3 {
        assert_eq!(transaction.execute(&insert, &[&id, &"ann", &at, &vec![0.5]]).await?, 1);
    }
    let portal = transaction.bind("SELECT * FROM t WHERE at <= $1 ORDER BY id LIMIT $2", &[&at, &9_i64]).await?;
    assert_eq!(transaction.query_portal(&portal, 2).await?.len(), 2);
    let [last] = &transaction.query_portal(&portal, 2).await?[..] else { panic!("one row is left") };
    let found: (i32, &str, NaiveDateTime, Vec<f64>) = (last.get(0), last.get(1), last.get(2), last.get(3));
    assert_eq!(found, (3, "ann", at, vec![0.5]));
    transaction.commit().await?;

    let mut changes = Box::pin(follower.query_raw("SELECT name FROM t WHERE id = $1 EMIT CHANGES", [2]).await?);
    assert_eq!(client.execute("UPDATE t SET name = $1 WHERE id = ANY($2)", &[&"bob", &vec![2, 3]]).await?, 2);
    let mut seen = Vec::new();
    while seen.last().is_none_or(|change| change != "+bob") {
        let row = changes.try_next().await?.unwrap();
        seen.push(format!("{}{}", row.get::<_, &str>("_op"), row.get::<_, &str>("name")));
    }
    // The query may have begun before the update or after it.
    assert!(seen == ["+ann", "-ann", "+bob"] || seen == ["+bob"], "{seen:?}");
    follower.cancel_token().cancel_query(NoTls).await?;
    assert_eq!(changes.try_next().await.unwrap_err().code(), Some(&SqlState::QUERY_CANCELED));
    assert_eq!(follower.query_one("SELECT count(*) FROM t", &[]).await?.get::<_, i64>(0), 3);

    server.stop().await?;
    Ok(running.await??)
}
