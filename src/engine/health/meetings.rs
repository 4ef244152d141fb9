//! Running the [agreement](super::agreement) of a shrink on the control channel.
//!
//! The caller asks, and the control thread answers, also after the call has returned.

use std::collections::HashMap;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::agreement::{Agreement, Part, Stance};
use crate::transport::control::{Control, Notice, Subject};

const PAGE: usize = 480;

/// A stance as it travels. Any lower number is the leader that the rank follows.
const DECIDED: u32 = u32::MAX;
const NOT_YET: u32 = u32::MAX - 1;
const LEFT: u32 = u32::MAX - 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Answer {
    stance: u32,
    len: u32,
    /// The next part of a decision, which has a byte for each member.
    page: [u8; PAGE],
}

pub(crate) struct Meeting {
    pub(in crate::engine) agreement: Agreement,
    pub(in crate::engine) members: Arc<[u32]>,
    /// By the job's rank: the place of each that owes an answer, and as much as has come of its decision.
    pub(in crate::engine) asked: HashMap<usize, (usize, Vec<Part>)>,
}

/// By the context of the communicator that each makes.
#[derive(Default)]
pub(crate) struct Meetings(pub HashMap<u64, Meeting>);

impl Meetings {
    /// `is_open` is whether this rank still has the communicator that is being shrunk.
    pub fn answer(&self, control: &Control, to: usize, context: u64, is_open: bool) {
        let send = |stance, stays: &[Part]| {
            let page = std::array::from_fn(|index| stays.get(index).map_or(0, |&part| part as u8));
            control.send(to, Notice::new(Subject::Present, context, Answer { stance, len: stays.len() as u32, page }));
        };
        match self.0.get(&context).map(|meeting| meeting.agreement.stance()) {
            Some(Stance::Decided(stays)) => stays.chunks(PAGE).for_each(|page| send(DECIDED, page)),
            _ if !is_open => send(LEFT, &[]),
            Some(&Stance::Follows(leader)) => send(leader as u32, &[]),
            _ => send(NOT_YET, &[]),
        }
    }

    pub fn hear(&mut self, from: usize, notice: &Notice) {
        let Some(Meeting { agreement, members, asked }) = self.0.get_mut(&notice.context) else { return };
        let (answer, Some((place, stays))) = (notice.value::<Answer>(), asked.get_mut(&from)) else { return };
        stays.extend(
            answer.page[..answer.len as usize]
                .iter()
                .map(|&byte| [Part::Stays, Part::Left, Part::Silent][usize::from(byte)]),
        );
        let stance = match answer.stance {
            DECIDED if stays.len() < members.len() => return,
            DECIDED => Stance::Decided(stays.as_slice().into()),
            NOT_YET => Stance::NotYet,
            LEFT => Stance::Left,
            leader => Stance::Follows(leader as usize),
        };
        agreement.hear(*place, stance);
        asked.remove(&from);
    }
}
