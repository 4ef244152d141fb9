//! Any text, through the parser.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(datatype) = text.parse::<zcoll::Datatype>() {
        assert_eq!(datatype.to_string().parse().as_ref(), Ok(&datatype));
        zcoll_fuzz::examine(&datatype);
    }
});
