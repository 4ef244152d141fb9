//! Any bytes after a valid start, through the decoder.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok((datatype, used)) = zcoll::Datatype::decode(&[b"ZT\x01", bytes].concat()) {
        assert!(used <= bytes.len() + 3);
        zcoll_fuzz::examine(&datatype);
    }
});
