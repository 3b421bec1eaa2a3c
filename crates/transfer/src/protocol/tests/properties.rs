//! Any fragmentation, and any bytes at all.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::*;

fn message() -> impl Strategy<Value = Message<'static>> {
    let number = || prop_oneof![9 => 0..10u64, 1 => any::<u64>()];
    let other = (0..2u32, 0..3u32).prop_map(|(slot, generation)| Token { slot, generation });
    let token = prop_oneof![9 => Just(FIRST), 1 => other];
    let fields = (0..14usize, token, [number(), number(), number()], any::<Proof>());
    fields.prop_map(|(kind, token, [a, b, c], proof)| match kind {
        0 => Message::Open { grant: a, part: Some(b as u32), proof },
        1 => Message::Notify { channel: a, payload: proof.to_vec().into() },
        2 => {
            let offer = Offer::Places { places: vec![Place { id: a, offset: 0 }], exports: vec![] };
            Message::Opened { token, proof, offer, is_ready: a % 2 == 0 }
        }
        3 => Message::Data,
        4 => Message::Done,
        5 => Message::Refused(Refusal::Closed),
        6 => Message::Recall(token),
        _ => read_and_write(token, span(a as usize % 2, b, c as usize))[kind % 2].clone(),
    })
}

/// Places at which to put a byte in place of up to two others.
fn edits() -> impl Strategy<Value = Vec<(Index, usize, u8)>> {
    vec((any::<Index>(), prop_oneof![4 => Just(1), 1 => 0..3usize], any::<u8>()), 0..4)
}

fn edited(mut bytes: Vec<u8>, edits: &[(Index, usize, u8)]) -> Vec<u8> {
    for &(at, len, byte) in edits {
        let at = at.index(bytes.len() + 1);
        bytes.splice(at..bytes.len().min(at + len), [byte]);
    }
    bytes
}

proptest! {
    #[test]
    fn transfers_and_notifications_survive_any_fragmentation(
        contents in vec(vec(any::<u8>(), 0..1500), 0..4),
        cuts in vec(prop_oneof![1..10usize, 1..5000usize], 1..5),
        payload in vec(any::<u8>(), 0..1000),
    ) {
        let lens: Vec<_> = contents.iter().map(Vec::len).collect();
        let (pair, copy) = (Pair::new(&lens, &cuts), filled(&lens, 0));
        let source: Vec<_> = contents.iter().cloned().map(Tensor::from).collect();
        let (handle, all) = (pair.region.handle(), contents.concat());
        let (write, read) = (Op::write(handle, source), Op::read(handle, copy.clone()));
        for (op, to) in [(write, &pair.tensors), (read, &copy)] {
            let flight = pair.start(Plan::new([op]).unwrap(), Some(&payload));
            let mut heard = Vec::new();
            pair.run_until(|| { heard = pair.owner.notifications(); !heard.is_empty() })?;
            prop_assert!(heard == [&payload[..]] && bytes(to) == all);
            pair.finish(&flight)?;
            prop_assert!(pair.owner.notifications().is_empty());
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4000))]

    #[test]
    fn a_frame_decodes_to_its_message_and_no_damage_panics(
        sent in message(), cut: Index, edits in edits(),
    ) {
        let frame = frames([sent.clone()]);
        let (len, message) = wire::decode(&frame, MAX_FRAME_BYTES)?;
        prop_assert_eq!(message, Some(sent));
        let (needed, message) = wire::decode(&frame[..cut.index(len)], MAX_FRAME_BYTES)?;
        prop_assert!(message.is_none() && (cut.index(len) + 1..=len).contains(&needed));
        let damaged = edited(frame, &edits);
        if let Ok((len, Some(_))) = wire::decode(&damaged, MAX_FRAME_BYTES) {
            prop_assert!(len <= damaged.len());
        }
    }

    #[test]
    fn no_input_panics_a_session_or_reaches_bytes_that_were_not_opened(
        input in prop_oneof![1 => any::<Vec<u8>>(), 9 => vec(message(), 1..6).prop_map(frames)],
        edits in edits(),
        steps in 0..12,
    ) {
        let (pair, local) = (Pair::new(&[8, 8], &[1000]), Memory::from(vec![0; 24]));
        let (part, middle) = (pair.region.handle().get(0).unwrap(), local.slice(8..16).unwrap());
        let flight = pair.start(Plan::new([Op::read(&part, Tensor::from(middle))])?, Some(b""));
        let mut left = 0..steps;
        pair.run_until(|| left.next().is_none())?;
        for end in [&pair.dialler, &pair.owner] {
            let _ = end.hear(&edited(input.clone(), &edits));
            end.close(&Error::new(ErrorKind::PeerLost, "closed"));
        }
        prop_assert!(flight.outcome().is_some());
        prop_assert_eq!(pair.tensors.memories[1].to_vec(), [1; 8]);
        prop_assert!(local.to_vec()[..8] == [0; 8] && local.to_vec()[16..] == [0; 8]);
    }

    #[test]
    fn a_handle_survives_its_bytes_and_a_changed_one_is_refused_or_another(
        lens in vec(0..200usize, 0..4), writable: bool, edits in edits(), noise: Vec<u8>,
    ) {
        let ticket = Ticket { grant: 7, part: None, writable, key: [7; 32] };
        let handle = Handle::new(origin(), ticket, Arc::new(Layout::of(&filled(&lens, 0))?));
        let sent = handle.to_bytes();
        let received = Handle::from_bytes(&sent)?;
        prop_assert!(received == handle && received.to_bytes() == sent);
        let damaged = edited(sent.clone(), &edits);
        prop_assert_eq!(Handle::from_bytes(&damaged).is_ok(), damaged == sent);
        // With its checksum made right, the damage reaches the parser.
        let changed = edited(sent[..sent.len() - 8].to_vec(), &edits);
        for body in [changed, [&PREAMBLE, &noise[..]].concat()] {
            let sealed = crate::checksum::append(body.to_vec());
            let Ok(other) = Handle::from_bytes(&sealed) else { continue };
            let is_same = other.layout().lens == lens && other.is_writable() == writable;
            prop_assert!(is_same || other != handle);
            prop_assert_eq!(other.get(0).is_none(), other.is_empty());
        }
    }
}
