//! Only one process writes a database.

use object_store::memory::InMemory;

use super::*;

fn refuses_a_second_process(root: &Location) {
    let first = Storage::open(root).unwrap();
    let error = Storage::open(root).err().unwrap();
    assert!(error.message().contains(&format!("in use by another process (pid {})", std::process::id())), "{error}");
    log(&first, 1).unwrap();
    drop(first);
    assert_eq!(logged(&Storage::open(root).unwrap()).unwrap(), [1]);
}

fn fences_a_paused_process(root: &Location) {
    // After many snapshots, the numbers that the paused process goes for are free again.
    for snapshots in [0, 9] {
        let root = root.join(&format!("after-{snapshots}"));
        let paused = Storage::open(&root).unwrap();
        log(&paused, 1).unwrap();
        // A later lease that was given up lets the successor in without a wait for the first to lapse.
        let released = r#"{"holder":0,"process":0,"beat":0,"released":true}"#;
        root.join("leases/0000000002.json").put(released.into()).unwrap();
        let successor = Storage::open(&root).unwrap();
        assert_eq!(logged(&successor).unwrap(), [1]);
        for number in 2..2 + snapshots {
            log(&successor, number).and_then(|()| successor.snapshot(adding([number]), json!(0), number)).unwrap();
        }

        for error in [log(&paused, 50).unwrap_err(), paused.snapshot(adding([50]), json!(0), 50).unwrap_err()] {
            assert!(matches!(error, Error::Storage(_)) && error.message().contains("taken over"), "{error}");
        }
        log(&successor, 20).unwrap();
        drop((paused, successor));
        let third = Storage::open(&root).unwrap();
        assert!(live(&third, "job").unwrap().into_iter().eq(2..2 + snapshots));
        assert_eq!(logged(&third).unwrap(), if snapshots == 0 { vec![1, 20] } else { vec![20] });
    }
}

#[test]
fn a_second_process_is_refused() {
    refuses_a_second_process(&Location::of_folder(tempfile::tempdir().unwrap().path()));
    refuses_a_second_process(&Location::of_store(InMemory::new()));
}

#[test]
fn a_paused_process_cannot_commit_over_its_successor() {
    fences_a_paused_process(&Location::of_store(InMemory::new()));
}

#[test]
#[ignore = "needs the server of .ci/s3"]
fn one_writer_on_s3() {
    refuses_a_second_process(&Location::on_s3_server());
    fences_a_paused_process(&Location::on_s3_server());
}
