//! Draws each write as a tick at the time that it began, coloured by its fate.

use std::time::Duration;

use rolecall_lab::power_cut::Outcome;

use crate::svg::{Picture, SMALL_PRINT};

const SECONDS: std::ops::Range<f64> = -2.0..62.0;
const LEFT: f64 = 170.0;
const PIXELS_PER_SECOND: f64 = 11.0;
const ROW: usize = 28;
/// Colours that stay apart for colour-blind readers.
const FATES: [(&str, &str); 3] =
    [("acknowledged", "#b8c4cc"), ("held, then acknowledged", "#0072b2"), ("failed", "#d55e00")];

pub fn draw(panels: &[(&str, Vec<(&str, &Outcome)>)]) -> String {
    let x = |seconds: f64| LEFT + (seconds - SECONDS.start) * PIXELS_PER_SECOND;
    let (mut picture, mut y) = (Picture::default(), 0);
    for (title, rows) in panels {
        y += ROW;
        picture.text(10.0, y, "font-weight='bold'", title);
        for (name, outcome) in rows {
            y += ROW;
            picture.text(10.0, y, "", name);
            let mut paths = FATES.map(|_| String::new());
            for write in &outcome.ledger.writes {
                let (after, before) = (write.started - outcome.cut_at, outcome.cut_at - write.started);
                let seconds = after.as_secs_f64() - before.as_secs_f64();
                let was_held = write.ended - write.started > Duration::from_millis(300);
                if SECONDS.contains(&seconds) {
                    paths[if write.acknowledged { usize::from(was_held) } else { 2 }] +=
                        &format!("M{:.1} {}v20", x(seconds), y - 15);
                }
            }
            for (path, (_, colour)) in paths.iter().zip(FATES) {
                picture.path(colour, path);
            }
        }
        y += ROW;
        for second in (0..=60).step_by(10) {
            let label = if second == 0 { "power cut".into() } else { format!("{second} s") };
            picture.text(x(f64::from(second)), y - 5, SMALL_PRINT, &label);
        }
    }
    y += ROW;
    for ((name, colour), left) in FATES.into_iter().zip([LEFT, LEFT + 140.0, LEFT + 340.0]) {
        picture.bar(left, y - 11, 12.0, colour);
        picture.text(left + 18.0, y, "", name);
    }
    picture.finish(x(SECONDS.end) + 20.0, y + 15)
}
