//! Where each rank's time went, as an SVG of stacked bars.

use anyhow::Result;
use plotters::prelude::*;

use super::Shares;

const CULPRITS: [RGBColor; 3] = [RGBColor(213, 94, 0), RGBColor(230, 159, 0), RGBColor(204, 121, 167)];
const MOVING: RGBColor = RGBColor(0, 114, 178);
const OTHERS: RGBColor = RGBColor(240, 228, 66);
const OUTSIDE: RGBColor = RGBColor(200, 200, 200);

/// The first few `culprits` get a colour each.
pub fn draw(ranks: &[Shares], culprits: &[usize]) -> Result<String> {
    let (mut svg, culprits) = (String::new(), &culprits[..culprits.len().min(CULPRITS.len())]);
    let area = SVGBackend::with_string(&mut svg, (800, 360)).into_drawing_area();
    area.fill(&WHITE)?;
    let (last, longest) = (ranks.last().map_or(0, |it| it.rank), ranks.iter().map(|it| it.whole).fold(1e-6, f64::max));
    let mut chart = ChartBuilder::on(&area)
        .caption("Where each rank's time went", ("sans-serif", 16))
        .margin(10)
        .x_label_area_size(40)
        .y_label_area_size(60)
        .build_cartesian_2d(-0.5..1.35 * (last + 1) as f64, 0.0..1.02 * longest)?;
    let whole_rank = |at: &f64| if at.fract() == 0.0 && *at <= last as f64 { format!("{at}") } else { String::new() };
    chart
        .configure_mesh()
        .disable_x_mesh()
        .light_line_style(TRANSPARENT)
        .x_desc("rank")
        .y_desc("seconds")
        .x_label_formatter(&whole_rank)
        .draw()?;
    let of = |times: &dyn Fn(&Shares) -> f64| Vec::from_iter(ranks.iter().map(times));
    let waited = |it: &Shares, is_meant: &dyn Fn(&usize) -> bool| {
        it.waiting.iter().filter(|it| is_meant(&it.0)).map(|it| it.1).sum()
    };
    let mut layers = vec![("moving data".to_owned(), MOVING, of(&|it| it.moving))];
    for (culprit, colour) in culprits.iter().zip(CULPRITS) {
        layers.push((format!("waiting for rank {culprit}"), colour, of(&|it| waited(it, &|rank| rank == culprit))));
    }
    layers.push((
        "waiting for others".into(),
        OTHERS,
        of(&|it| it.for_any + waited(it, &|rank| !culprits.contains(rank))),
    ));
    layers.push(("outside any call".into(), OUTSIDE, of(&Shares::outside)));
    let mut tops = vec![0.0; ranks.len()];
    for (name, colour, heights) in layers {
        let bars = ranks.iter().zip(&mut tops).zip(heights).map(|((it, top), height)| {
            let (middle, bottom) = (it.rank as f64, std::mem::replace(top, *top + height));
            Rectangle::new([(middle - 0.4, bottom), (middle + 0.4, *top)], colour.filled())
        });
        chart
            .draw_series(bars)?
            .label(name)
            .legend(move |(x, y)| Rectangle::new([(x, y - 5), (x + 10, y + 5)], colour.filled()));
    }
    chart.configure_series_labels().position(SeriesLabelPosition::UpperRight).background_style(WHITE).draw()?;
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
