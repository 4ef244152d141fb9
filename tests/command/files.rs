//! `explain`, `pack`, `unpack` and `info`, and the files that `bench` reads.

use super::*;

#[test]
fn explain_gives_json_with_the_facts() {
    let expected = r#"{"type":"vector(4,1,-1,i32)","count":2,"size":16,"lb":-12,"extent":16,"true_lb":-12,"true_extent":16,"runs":8,"overlaps":false}"#;
    assert_eq!(run("zcoll explain 'vector(4, 1, -1, int)' --count 2 --json").succeeds().trim(), expected);
    assert_eq!(
        run(r"printf '\xef\xbb\xbfvector(4,1,\r\n-1,i32)\r\n' >t; zcoll explain @t --json --count 2").succeeds().trim(),
        expected
    );
}

#[test]
fn explain_draws_the_layout_and_gives_the_reason_for_its_path() {
    let text = run("zcoll explain 'vector(32768,1,2,f64)'").succeeds();
    assert!(text.contains("#.#.#.#.") && text.contains("staged: the mean run, 8 B, is under 2048 B"), "{text}");
    assert!(run("zcoll explain 'vector(64,4096,8192,f64)'").succeeds().contains("zero-copy: runs of 32768 B"));
    assert!(
        run("zcoll explain 'vector(1000000000,1,2,vector(1000000000,1,2,u8))'")
            .succeeds()
            .contains("1000000000000000000, of 1 B")
    );
    run("zcoll explain 'vector(3,x,2,f64)'")
        .fails_with("column 10: expected a whole number, but found `x`\n  vector(3,x,2,f64)\n           ^");
}

#[test]
fn explain_meets_a_monstrous_layout_in_100_mb() {
    let explain = |layout: &str| run(&format!("{layout} >t; ulimit -v 100000; zcoll explain @t"));
    explain("(yes 'dup(' | head -100000; echo f64; yes ')' | head -100000)")
        .fails_with("more than 256 constructors deep");
    explain("echo 'vector(4611686018427387904,4,5,f64)'").fails_with("do not fit in 64 bits");
    for inner in ["1,2", "1,0", "1,-3"] {
        assert!(
            explain(&format!("echo 'hvector(1000000000,1,7,vector(1000000000,{inner},u8))'"))
                .succeeds()
                .contains("overlaps")
        );
    }
}

#[test]
fn pack_and_unpack_are_inverses_and_leave_the_gaps() {
    let commands = "printf 0123456789 >typed; printf .......... >copy
        zcoll pack 'vector(2,1,-2,u8)' typed packed --origin 3 --count 2 && zcoll unpack 'vector(2,1,-2,u8)' packed copy --origin 3 --count 2
        cat packed copy";
    assert_eq!(run(commands).succeeds(), "3164.1.34.6...");
    assert_eq!(run(": >empty; zcoll pack 'contiguous(0,f64)' empty out && zcoll unpack 'contiguous(0,f64)' out empty && wc -c <out").succeeds(), "0\n");
}

#[test]
fn a_refused_pack_or_unpack_changes_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let run = |command| shell(folder.path(), command);
    run("printf abcdef >typed; printf XY >packed; ln typed twin").succeeds();
    run("zcoll pack 'vector(4,1,2,u8)' typed packed").fails_with("covers bytes 0..7 but the buffer has 6");
    run("zcoll pack u8 typed twin").fails_with("are the same file");
    run("zcoll pack u8 typed /dev/full").fails_with("No space left");
    run("zcoll unpack 'contiguous(3,u8)' packed typed").fails_with("has 2 bytes but the layout takes 3");
    run("zcoll unpack 'vector(2,1,0,u8)' packed typed").fails_with("names some byte twice");
    run("zcoll unpack u16 packed missing").fails_with("unpack writes into an existing file");
    assert_eq!(run("cat typed packed").succeeds(), "abcdefXY");
}

#[test]
fn info_names_the_host_and_warns_of_low_limits_and_an_old_kernel() {
    let (host, hurt) = (run("uname -n").succeeds(), "ulimit -l 64 -n 100 -f 5000; setarch --uname-2.6 zcoll info");
    let (text, json) = (run(hurt).succeeds(), run(&format!("{hurt} --json")).succeeds());
    let facts: serde_json::Value = json.parse().unwrap();
    assert!(facts["host"] == host.trim() && text.contains(&format!("host: {}", host.trim())), "{text}");
    assert!(facts["locked_memory"] == 65536 && facts["settings"]["ZCOLL_TRANSPORT"] == "auto", "{json}");
    for words in ["ulimit -l", "ulimit -n", "ulimit -f", "older than 5.12"] {
        assert!(text.contains(words) && facts["warnings"].to_string().contains(words), "{text}");
    }
    assert!(!run("zcoll info").succeeds().contains("ulimit -f"));
}

#[test]
fn info_shows_the_settings_in_force_and_a_misspelt_one_gets_a_warning() {
    let outcome = run("ZCOLL_EAGER_LIMIT=4k ZCOLL_TRANSPROT=tcp zcoll info");
    assert!(outcome.err.contains("ZCOLL_TRANSPROT is not a setting, and is ignored; the nearest is ZCOLL_TRANSPORT"));
    assert!(outcome.succeeds().contains("*ZCOLL_EAGER_LIMIT=4k"));
    run("ZCOLL_QP_RETRIES=9 zcoll info").fails_with("must be a number from 0 to 7");
}

#[test]
fn a_job_warns_once_of_a_misspelt_setting_and_never_of_a_modules_variables() {
    let outcome = run("ZCOLL_ROOT=/ ZCOLL_VERSION=1 ZCOLL_TRANSPROT=tcp zcoll check -n 3 --cases 2");
    assert_eq!(outcome.err.matches("is not a setting").count(), 1, "{}", outcome.err);
    assert!(outcome.err.contains("ZCOLL_TRANSPROT"));
}

#[test]
fn the_sites_defaults_lie_in_the_commands_prefix_or_in_the_one_that_is_named() {
    let site = "mkdir -p site/{bin,etc}; printf 'version = 1\\nsegment = 4096\\nlocal_run = 64' >site/etc/zcoll.toml";
    for command in ["cp $(which zcoll) site/bin; site/bin/zcoll", "ZCOLL_ROOT=$PWD/site zcoll"] {
        let shown = run(&format!("{site}; export ZCOLL_LOCAL_RUN=32; {command} info --json")).succeeds();
        let facts: serde_json::Value = shown.parse().unwrap();
        let (values, origins) = (&facts["settings"], &facts["origins"]);
        assert!(values["ZCOLL_SEGMENT"] == "4096" && values["ZCOLL_LOCAL_RUN"] == "32", "{shown}");
        assert!(origins["ZCOLL_SEGMENT"].as_str().unwrap().ends_with("site/etc/zcoll.toml"));
        assert_eq!(origins["ZCOLL_LOCAL_RUN"], "the environment");
        assert_eq!(format!("zcoll {}\n", facts["version"].as_str().unwrap()), run("zcoll --version").succeeds());
    }
}

#[test]
fn preload_says_how_to_build_a_library_that_is_missing() {
    run("zcoll preload true").fails_with("--mpicc WRAPPER");
    run("zcoll preload ./absent --flag").fails_with("cannot run ./absent");
}

#[test]
fn a_layouts_file_is_read_as_people_save_it() {
    let cases = |file: &str| {
        let csv = run(&format!("printf '{file}' >layouts; zcoll bench pack --layouts layouts --csv")).succeeds();
        csv.lines().map(|line| line.rsplitn(3, ',').last().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let clean = cases(r"a\tf64\tvector(9,1,2,f64)\n=b\t-\ti16_i32\n");
    assert_eq!(clean, ["suite,case,bytes,ranks", "pack,a,72,1", "pack,'=b,6,1"]);
    assert_eq!(
        cases(
            r#"\xef\xbb\xbf# mine\r\nname\telement\tlayout\r\n\r\na\tdouble\t"vector(9,1,2,f64)"\t\r\n=b  -  i16_i32"#
        ),
        clean
    );
    run(r"printf 'a\tf32\tf32\nb\tf64\tvector(2,f64)\n' >layouts; zcoll bench pack --layouts layouts")
        .fails_with("layouts, line 2");
}
