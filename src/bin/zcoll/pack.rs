//! `zcoll pack` and `zcoll unpack`, on memory-mapped raw files.
//!
//! A store to a mapping on a full disk raises a signal, so the room is reserved first.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use memmap2::{Mmap, MmapMut};
use nix::fcntl::posix_fallocate;
use zcoll::{Layout, RecvConvertor, SendConvertor};

use crate::args;

const PIECE: usize = 1 << 20;
const PAGE: usize = 4096;

#[derive(clap::Args)]
pub struct Args {
    /// A layout, such as 'vector(1000,1,3,u8)', or @FILE
    layout: String,
    /// The file to read: typed for pack, packed for unpack
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The file to write. For unpack it must exist, and keeps its other bytes
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// How many instances, one extent apart
    #[arg(long, value_name = "N", default_value = "1", value_parser = args::number)]
    count: usize,
    /// Where offset 0 lies in the typed file
    #[arg(long, value_name = "BYTES", default_value = "0", value_parser = args::bytes)]
    origin: usize,
}

/// Opens a regular file. Opening a pipe could block, so its kind is looked at first.
fn open(path: &Path, write: bool) -> Result<File> {
    let context = || format!("cannot open {}", path.display());
    ensure!(
        path.metadata().with_context(context)?.is_file(),
        "{} is not a regular file, so it cannot be mapped",
        path.display()
    );
    OpenOptions::new().read(true).write(write).open(path).with_context(context)
}

fn map_input(args: &Args) -> Result<Mmap> {
    let file = open(&args.input, false)?;
    let identity = |file: std::fs::Metadata| (file.dev(), file.ino());
    let same = args.output.metadata().ok().map(identity) == Some(identity(file.metadata()?));
    ensure!(!same, "{} and {} are the same file; write to another", args.input.display(), args.output.display());
    // SAFETY: this process does not change the file, and any bytes in it are valid.
    unsafe { Mmap::map(&file) }.with_context(|| format!("cannot map {}", args.input.display()))
}

pub fn pack(args: &Args) -> Result<()> {
    let (datatype, typed) = (args::layout(&args.layout)?, map_input(args)?);
    let view =
        datatype.view_at(&typed, args.origin, args.count).with_context(|| format!("in {}", args.input.display()))?;
    let mut convertor = SendConvertor::new(view);
    let mut write = || {
        let (mut output, mut piece) = (File::create(&args.output)?, vec![0; PIECE]);
        if output.metadata()?.is_file() && convertor.remaining() > 0 {
            let space = nix::sys::statvfs::fstatvfs(&output)?;
            let (needed, free) = (convertor.remaining() as u64, space.blocks_free() * space.fragment_size());
            ensure!(space.blocks() == 0 || needed <= free, "it needs {needed} bytes and the disk has {free} free");
        }
        while let len @ 1.. = convertor.pack(&mut piece) {
            output.write_all(&piece[..len])?;
        }
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", args.output.display()))
}

pub fn unpack(args: &Args) -> Result<()> {
    let (datatype, packed, name) = (args::layout(&args.layout)?, map_input(args)?, args.output.display());
    let file = open(&args.output, true).context("unpack writes into an existing file")?;
    // SAFETY: this is the process's only mapping of the file, and any bytes in it are valid.
    let mut typed = unsafe { MmapMut::map_mut(&file) }.with_context(|| format!("cannot map {name}"))?;
    let view = datatype.view_mut_at(&mut typed, args.origin, args.count).with_context(|| format!("in {name}"))?;
    ensure!(
        packed.len() == view.len(),
        "{} has {} bytes but the layout takes {}; check the layout and --count",
        args.input.display(),
        packed.len(),
        view.len()
    );
    reserve(&file, view.layout(), args.origin).with_context(|| format!("cannot make room in {name}"))?;
    RecvConvertor::new(view).unpack(&packed);
    typed.flush().with_context(|| format!("cannot write {name}"))
}

/// Gives disk blocks to the pages of a sparse file that the layout will write.
fn reserve(file: &File, layout: &Layout, origin: usize) -> Result<()> {
    let metadata = file.metadata()?;
    if metadata.blocks() * 512 >= metadata.len() || layout.size() == 0 {
        return Ok(());
    }
    let allocate = |start: isize, len: usize| {
        let start = origin.wrapping_add_signed(start);
        let (start, end) = (start - start % PAGE, (start + len).next_multiple_of(PAGE).min(metadata.len() as usize));
        posix_fallocate(file, start as i64, (end - start) as i64)
    };
    if layout.span().len() / layout.runs() <= PAGE {
        return Ok(allocate(layout.span().start, layout.span().len())?);
    }
    Ok(layout.cursor().try_for_each(|run| allocate(run.offset, run.len))?)
}
