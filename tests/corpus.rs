//! Layouts whose answers Open MPI and MPICH agree on. The corpus is not part of the project:
//! `CORPUS=FILE cargo test --test corpus -- --ignored` runs it.

use serde_json::Value;
use zcoll::{Datatype, RecvConvertor, Run, SendConvertor};

fn cases() -> Vec<Value> {
    let path = std::env::var("CORPUS").expect("CORPUS names datatypes.jsonl");
    let cases: Vec<Value> = std::fs::read_to_string(path).unwrap().lines().map(|line| line.parse().unwrap()).collect();
    assert!(cases.len() >= 600);
    cases
}

#[test]
#[ignore = "needs the corpus"]
fn every_case_agrees() {
    for case in cases() {
        let (text, count) = (case["type"].as_str().unwrap(), case["count"].as_u64().unwrap() as usize);
        let datatype: Datatype = text.parse().unwrap();
        let layout = datatype.layout(count).unwrap();
        let span = layout.span().start.min(0)..layout.span().end;
        let origin = span.start.unsigned_abs();
        let memory: Vec<u8> = span.map(|offset| ((offset as u32).wrapping_mul(2_654_435_761) >> 24) as u8).collect();
        let packed = SendConvertor::new(datatype.view_at(&memory, origin, count).unwrap()).stage().unwrap();
        let answer = serde_json::json!({
            "name": case["name"], "type": datatype.to_string(), "count": count,
            "size": datatype.size(), "lb": datatype.lb(), "extent": datatype.extent(),
            "true_lb": datatype.true_lb(), "true_extent": datatype.true_extent(),
            "runs": layout.runs(), "overlaps": layout.overlaps().unwrap(), "crc32": crc32fast::hash(&packed),
        });
        assert_eq!(answer, case);
        assert_eq!(layout.cursor().count(), layout.runs(), "{text}");

        let mut copy = vec![0u8; memory.len()];
        match datatype.view_mut_at(&mut copy, origin, count) {
            Ok(view) => RecvConvertor::new(view).process(&packed, 0).unwrap(),
            Err(error) => {
                assert_eq!((error, &case["overlaps"]), (zcoll::Error::Overlap, &Value::Bool(true)), "{text}");
                continue;
            }
        }
        assert_eq!(
            SendConvertor::new(datatype.view_at(&copy, origin, count).unwrap()).stage().unwrap(),
            packed,
            "{text}"
        );
    }
}

#[test]
#[ignore = "needs the corpus"]
fn the_file_view_gives_one_list_in_batches_of_any_size() {
    let case = cases().into_iter().find(|case| case["name"] == "irregular-io-view").unwrap();
    let datatype: Datatype = case["type"].as_str().unwrap().parse().unwrap();
    let layout = datatype.layout(case["count"].as_u64().unwrap() as usize).unwrap();
    let [long, short, single] = [300, 10, 1].map(|size| {
        let (mut cursor, mut batch, mut all) = (layout.cursor(), vec![Run::default(); size], Vec::new());
        while let filled @ 1.. = cursor.next_runs(&mut batch) {
            all.extend_from_slice(&batch[..filled]);
        }
        all
    });
    assert_eq!(case["runs"], long.len());
    assert!(long == short && long == single);
}
